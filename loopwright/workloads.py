"""The catalogue of named workloads."""

from loopwright.datasets.workloads.catalogue import get, names

__all__ = ["get", "names"]
