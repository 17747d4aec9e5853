"""The side of a graph that lives in each of its actors. The driver enters through `calls`."""
