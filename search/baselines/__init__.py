"""The spaces of Halide's two GPU autoschedulers, in our steps. `docs/baselines.md` lists where each departs."""
