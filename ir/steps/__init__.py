"""The steps of a schedule. `Schedule` has a method for each, which documents it."""

from typing import Final

from loopwright.ir.steps.base import Step
from loopwright.ir.steps.fusion import ConsumeAt, Merge, RollUp
from loopwright.ir.steps.loops import Bind, Fuse, Occupy, Peel, Reorder, Split, Stream, Unroll, Vectorize
from loopwright.ir.steps.placement import Cache, CacheOutput, ComputeAt, Inline, Prefetch, Reuse
from loopwright.ir.steps.rfactor import Rfactor

_ALL: Final[tuple[type[Step], ...]] = (
    Split, Fuse, Peel, Reorder, Bind, Unroll, Vectorize, Rfactor, Inline, Merge, RollUp, ComputeAt, ConsumeAt, Cache,
    CacheOutput, Reuse, Prefetch, Stream, Occupy,
)  # fmt: skip
STEPS: Final = {step.kind: step for step in _ALL}

__all__ = [
    "STEPS", "Bind", "Cache", "CacheOutput", "ComputeAt", "ConsumeAt", "Fuse", "Inline", "Merge", "Occupy", "Peel",
    "Prefetch", "Reorder", "Reuse", "Rfactor", "RollUp", "Split", "Step", "Stream", "Unroll", "Vectorize",
]  # fmt: skip
