"""How bytes reach another process: shared memory, TCP, and device transports."""
