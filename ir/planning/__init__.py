"""From nests to a plan.

`threads` gives loops their lanes and warps, `storage` gives values their memory, `statements` says what a stage
does, `tree` puts that in loops, and `barriers` orders shared memory. `planner` checks the whole.
"""
