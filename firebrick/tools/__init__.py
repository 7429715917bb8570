"""The command line, checked builds and verification."""
