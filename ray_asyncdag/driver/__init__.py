"""The side of a graph that lives in the process that compiled it."""
