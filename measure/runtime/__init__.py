"""Finding a GPU, and loading and launching kernels on it through the driver."""
