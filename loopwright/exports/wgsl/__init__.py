"""The format `wgsl`."""
