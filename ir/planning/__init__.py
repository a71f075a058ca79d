"""From nests to a plan.

`threads` gives loops their lanes and warps, `storage` gives values their memory, `tree` writes the loops and
statements, `prefetch` runs stages ahead, and `barriers` orders shared memory. `planner` checks the whole.
"""
