"""ATen ops written in terms of simpler ones. Importing a file of them registers them."""

from firebrick.export.decompositions import arithmetic, convolution, indexing, reductions

__all__ = ["arithmetic", "convolution", "indexing", "reductions"]
