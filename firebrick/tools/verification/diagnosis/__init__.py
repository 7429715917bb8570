"""Finds the stage of the build, and the op, that a mismatch comes from."""
