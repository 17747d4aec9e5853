"""Sets up and takes down one session: the memory and connections that a graph runs on."""
