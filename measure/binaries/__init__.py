"""A schedule as code that a device can load."""
