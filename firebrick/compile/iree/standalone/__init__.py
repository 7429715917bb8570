"""A recipe as one MLIR module over tensors, for IREE's own tools and with no Firebrick runtime."""
