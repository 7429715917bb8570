"""The reference that a brick is compared with: the user's model in eager torch."""
