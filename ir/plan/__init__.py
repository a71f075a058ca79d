"""From loop nests to a plan, in which every choice is made. `nodes` defines the plan itself.

`threads` gives loops their lanes and warps, and `storage` gives values their memory. `statements`, `reduction`, `scan`
and `matrix` say what one stage does, with `states` and `look_back` to help. `tree` puts the stages of a kernel in their
loops, with the software pipelines of `prefetching` and `tma_pipelines`. `shared_space` lets tiles reuse shared memory,
`barriers` orders the accesses to it, and `planner` checks the whole.

`footprint` estimates a kernel's registers and shared memory without making a plan.
"""
