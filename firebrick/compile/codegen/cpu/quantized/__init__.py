"""Matmuls with a weight that is quantized in groups."""
