"""Decides where everything lives: tensors in chunks, buffers in the arena, kernels in segments."""
