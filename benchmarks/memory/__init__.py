"""Memory, read from outside the process."""
