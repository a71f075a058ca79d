"""Turning records into examples for a model, and scoring its predictions."""
