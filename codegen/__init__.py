"""From a plan to source code. `lower` makes the kernel IR, which `cuda` and `shaders` print.

`halide` and `triton` start from the scheduled nests, because their compilers plan threads and memory themselves.
"""
