"""The front end for checkpoints of the transformers library."""
