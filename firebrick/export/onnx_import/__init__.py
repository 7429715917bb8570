"""An ONNX file as a torch module that interprets it, so that it builds like any other model."""

from firebrick.export.onnx_import.source import recipe

__all__ = ["recipe"]
