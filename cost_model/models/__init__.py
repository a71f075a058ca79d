"""The cost models, and their files."""
