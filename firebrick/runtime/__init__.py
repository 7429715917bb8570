"""Brick to running model. Imports neither torch nor the compiler."""
