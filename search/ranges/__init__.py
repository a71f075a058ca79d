"""Tuning a range of sizes: the cells that it is cut into, the kernels that are tried in each, and the few kept."""
