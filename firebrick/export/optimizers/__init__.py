"""The user's optimizer: its groups, its state, and its step as a traced program."""
