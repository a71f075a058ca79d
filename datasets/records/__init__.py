"""Measurements: their records, the files that hold them, and their splits."""
