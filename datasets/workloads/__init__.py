"""The pipelines to measure: the catalogue of benchmark cases, and a generator of more."""
