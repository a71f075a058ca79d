"""Running kernels: on the CPU (`emulator`) or the GPU (`launch`), checked (`check`) and timed (`timer`).

`measurer` drives a search's candidates through a pool of compilers and one `bench` process that owns the GPU.
"""
