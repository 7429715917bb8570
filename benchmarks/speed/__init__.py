"""Time, against the fastest peer."""
