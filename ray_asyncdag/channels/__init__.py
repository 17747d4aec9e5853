"""How a value moves between processes: the Python half of the codec, and shared memory."""
