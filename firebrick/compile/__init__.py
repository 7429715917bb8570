"""ATen graphs to IREE modules to a brick."""
