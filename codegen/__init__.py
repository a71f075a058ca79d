"""From a plan to machine code: `lower` makes a `Program` of kernel IR, `cuda` prints it and `nvrtc` compiles it."""
