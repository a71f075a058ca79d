"""The tree of decisions that a strategy walks, and the trials of its leaves."""
