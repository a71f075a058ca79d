"""The format `kernel-tuner`."""
