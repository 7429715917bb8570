"""An ONNX file as a torch module that interprets it, so that it builds like any other model."""

from firebrick.export.frontends.onnx.source import recipe

__all__ = ["recipe"]
