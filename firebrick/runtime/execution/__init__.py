"""Matches a call to a compiled program, binds its buffers and runs it."""
