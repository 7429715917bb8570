"""Generators of CPU kernels, in MLIR's vector dialect."""
