"""Ordinary actor calls on the engine: a graph of one step, compiled on first use."""
