"""Free sizes while a call is traced, where they are torch's SymInts."""

from firebrick.export.symbolic.nodes import is_symbolic, shape_of, size_of, symint

__all__ = ["is_symbolic", "shape_of", "size_of", "symint"]
