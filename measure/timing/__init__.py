"""Timing kernels, and the checks that each must pass first."""
