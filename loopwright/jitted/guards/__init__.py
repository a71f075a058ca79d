"""Guards: the checks that tell whether a trace still gives what the plain function would give now.

While a function is traced, `watching` sees each piece of code that runs. `reach` follows the names in that code from
the function and its static arguments, through `namespaces`, and writes a condition on each of the `values` that it
finds into a `program`, which is straight-line code. Arrays are compared by `contents`, and `randomness` finds draws
from a generator. `variants` keeps the traces of one signature, each with its guard.
"""

from loopwright.jitted.guards.variants import Variants
from loopwright.jitted.guards.watching import ALWAYS, Guard, Watch, guarded

__all__ = ["ALWAYS", "Guard", "Variants", "Watch", "guarded"]
