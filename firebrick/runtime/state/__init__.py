"""A model's tensors while it runs: shared between clones, edited, paged and saved."""
