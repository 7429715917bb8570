"""Rewrites of the kernel IR. `pass_list` has them all, in order."""
