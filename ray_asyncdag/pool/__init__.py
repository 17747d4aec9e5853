"""Balances requests over whole graphs or single actors."""
