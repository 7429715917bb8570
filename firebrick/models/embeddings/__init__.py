"""Models that learn representations without labels."""
