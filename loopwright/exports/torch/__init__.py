"""The format `torch`."""
