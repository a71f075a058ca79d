"""The check that a kernel must pass before it is timed. `expectation` is where it starts."""
