"""Kernel generators for GPUs, over the same kernel list as the CPUs'."""
