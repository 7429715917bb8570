"""`firebrick.jit`: compiled code behind a torch module or a training function."""
