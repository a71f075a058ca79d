"""The format `triton`."""
