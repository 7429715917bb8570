"""Remembers that a build has passed its check, so that the same build need not repeat it."""
