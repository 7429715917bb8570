"""Generates MLIR from the kernel IR. The files here serve both `cpu` and `gpu`."""
