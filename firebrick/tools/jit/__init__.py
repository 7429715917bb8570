"""`firebrick.jit`: compiled inference behind a torch module."""
