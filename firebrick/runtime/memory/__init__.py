"""Keeps a model under its memory limit: the ladder, the budget and the workspaces."""
