"""A training function as one compiled program, which runs on torch's own tensors."""
