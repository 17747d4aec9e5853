"""See what a graph does: its plan, its statistics and its timeline."""
