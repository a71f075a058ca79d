"""Timing kernels, and the order in which each is first checked."""
