"""From a NumPy function to a pipeline.

`trace` calls the function with `Traced` arrays. NumPy hands each operation on one to `elementwise`, `views`,
`reductions`, `scans` or `products`, which add a provisional stage to the `Recording`. `folding` then merges the
stages that nobody would want to schedule apart.
"""

from loopwright.ir.tracing import elementwise, products, reductions, views
from loopwright.ir.tracing.stages import Reducer, arange, compute, erf, reduce
from loopwright.ir.tracing.trace import trace

__all__ = ["Reducer", "arange", "compute", "elementwise", "erf", "products", "reduce", "reductions", "trace", "views"]
