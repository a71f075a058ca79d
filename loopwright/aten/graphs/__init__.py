"""Whole graphs as Inductor has them, cut into pipelines.

`regions` cuts a graph where Inductor would store its values anyway, and `layouts` gives each value at a cut an order.
Equal regions make one of the `tasks`. `models` finds those of a model without running it.
"""
