"""The training step: gradients, their accumulation, and the optimizer's update."""
