"""Checks beside the comparison of each call with eager torch."""
