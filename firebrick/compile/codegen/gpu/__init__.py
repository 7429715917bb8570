"""Generators of GPU kernels, from the same kernel IR as the CPU's."""
