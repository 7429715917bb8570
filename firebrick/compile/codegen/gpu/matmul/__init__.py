"""Every matmul on a GPU, the passes of convolutions included. `generate.py` is the way in."""
