"""Puts generated kernels into IREE modules, and compiles them."""
