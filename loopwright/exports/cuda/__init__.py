"""The format `cuda`."""
