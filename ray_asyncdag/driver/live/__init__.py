"""A graph as all the driver's threads share it: its state, its submits and its results."""
