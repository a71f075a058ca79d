"""The time that no schedule of a pipeline can beat."""
