"""From loop nests to a plan, in which every choice is made. `nodes` defines the plan itself.

`threads` gives loops their lanes and warps, and `storage` gives values their memory. `statements`, `reduction` and
`scan` say what one stage does, with `states` and `look_back` to help. `tree` puts the stages of a kernel in their
loops, `barriers` orders shared memory, and `planner` checks the whole.
"""
