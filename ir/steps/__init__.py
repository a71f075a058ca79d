"""The steps of a schedule. `Schedule` has a method for each, which documents it."""

from typing import Final

from loopwright.ir.steps.base import Step
from loopwright.ir.steps.loops import Bind, Fuse, Occupy, Reorder, Split, Unroll, Vectorize
from loopwright.ir.steps.placement import Cache, ComputeAt, ConsumeAt, Inline, Prefetch
from loopwright.ir.steps.rfactor import Rfactor

_ALL: Final[tuple[type[Step], ...]] = (
    Split, Fuse, Reorder, Bind, Unroll, Vectorize, Rfactor, Inline, ComputeAt, ConsumeAt, Cache, Prefetch, Occupy,
)  # fmt: skip
STEPS: Final = {step.kind: step for step in _ALL}

__all__ = [
    "STEPS", "Bind", "Cache", "ComputeAt", "ConsumeAt", "Fuse", "Inline", "Occupy", "Prefetch", "Reorder", "Rfactor",
    "Split", "Step", "Unroll", "Vectorize",
]  # fmt: skip
