"""Torch model to flat ATen graphs."""
