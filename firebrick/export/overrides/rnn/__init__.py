"""torch's recurrent layers as loops."""
