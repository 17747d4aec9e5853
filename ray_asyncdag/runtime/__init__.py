"""Runs a Plan: the driver's graph and results, each actor's program, and their supervision."""
