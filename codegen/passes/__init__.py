"""The parts of lowering: each spells out or improves one aspect of a plan's statements."""
