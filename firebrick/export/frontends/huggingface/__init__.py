"""Recipes for the checkpoints of the transformers library."""
