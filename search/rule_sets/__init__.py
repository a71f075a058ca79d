"""The named sets of rules.

Beside the default there are the spaces of Halide's two GPU autoschedulers, which `docs/baselines.md` describes, and
spaces that hold only what Halide or Triton can express.
"""
