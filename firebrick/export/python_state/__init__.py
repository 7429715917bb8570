"""Finds the state that a model keeps in Python, which a trace cannot see."""
