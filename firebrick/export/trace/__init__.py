"""Records the ATen ops that a function runs on fake tensors."""
