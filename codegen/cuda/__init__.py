"""Printing the kernel IR as CUDA, and compiling it with NVRTC."""
