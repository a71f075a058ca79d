"""Running kernels: on a GPU (`runtime`), the CPU (`emulator`) or a WebGPU adapter, after a `check` and with `timing`.

`workers` gives a search a pool of compiler processes, and for each GPU one process that checks and times.
"""
