"""Ray actors in groups, with no compiled graph: placing, scheduling and waiting for nodes."""
