"""What users hold: the graph, its refs and futures, `map` and `wait`."""
