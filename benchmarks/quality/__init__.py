"""How well trained bricks do their task."""
