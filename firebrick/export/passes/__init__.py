"""Rewrites of captured graphs, before they are lowered to kernels."""
