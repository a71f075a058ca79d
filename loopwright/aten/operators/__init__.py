"""ATen's operators, each written in NumPy on traced arrays. Importing a module registers its own."""

from loopwright.aten.operators import (  # noqa: F401
    attention,
    convolutions,
    elementwise,
    indexing,
    pooling,
    products,
    reductions,
    views,
)
from loopwright.aten.operators.table import OPERATORS

__all__ = ["OPERATORS"]
