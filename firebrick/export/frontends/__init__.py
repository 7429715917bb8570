"""Recipes from what other tools have saved."""
