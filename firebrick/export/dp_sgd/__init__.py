"""DP-SGD: the loss is captured for one example, and that graph is then run on every row."""
