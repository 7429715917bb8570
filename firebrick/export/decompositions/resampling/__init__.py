"""Pools and resizes, as weighted sums of pixels."""
