"""The format `halide`."""
