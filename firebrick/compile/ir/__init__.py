"""The kernel IR: what a program computes, for no target in particular."""
