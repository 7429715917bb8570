"""Writes ONNX files, and compares them with eager torch in ONNX Runtime."""
