"""ATen graphs to kernels. Importing a file of rules registers them."""

from firebrick.compile.lowering import indexing, pointwise, reductions, views

__all__ = ["indexing", "pointwise", "reductions", "views"]
