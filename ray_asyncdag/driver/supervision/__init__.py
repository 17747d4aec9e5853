"""Starts a graph, and watches it from the supervisor's thread until it has ended."""
