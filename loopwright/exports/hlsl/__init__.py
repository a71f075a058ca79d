"""The format `hlsl`."""
