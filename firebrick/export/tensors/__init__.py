"""Tensors whose values are read or computed only when they are needed."""
