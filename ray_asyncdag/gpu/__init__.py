"""This process's own GPU, and the NVIDIA libraries that drive it."""
