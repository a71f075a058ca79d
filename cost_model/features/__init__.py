"""A schedule as numbers, counted from its plan."""
