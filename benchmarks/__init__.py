"""Firebrick against torch, on the same work."""
