"""Comparing a brick with the user's own model and optimizer in eager torch."""
