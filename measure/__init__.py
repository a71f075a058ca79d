"""Running, checking and timing kernels.

`runtime` runs them on a GPU, `emulator` on the CPU and `webgpu` on a WebGPU adapter. `check` compares their results
with the reference, and `timing` times those that pass. `workers` gives a search a pool of compiler processes, and for
each GPU one process that checks and times.
"""
