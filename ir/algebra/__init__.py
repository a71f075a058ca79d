"""Scalars: their types, operations, expressions and reducers, and the integer arithmetic of indices."""
