"""A schedule, which joins a pipeline, a target and a list of steps, and its JSON form."""
