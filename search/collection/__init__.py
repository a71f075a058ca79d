"""Measuring many schedules of many pipelines, for a dataset."""
