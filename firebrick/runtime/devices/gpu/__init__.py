"""Running on a GPU, whose memory is its own."""
