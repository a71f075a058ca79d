"""Running searches on spaces that are already measured, and comparing their results."""
