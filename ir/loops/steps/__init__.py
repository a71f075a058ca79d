"""The steps of a schedule. `Schedule` has a method for each, which documents it."""

from typing import Final

from loopwright.ir.loops.steps.base import Step
from loopwright.ir.loops.steps.dividing import Chunk, Outline
from loopwright.ir.loops.steps.fusion import ConsumeAt, Merge, RollUp
from loopwright.ir.loops.steps.launch import Occupy, Persist, Prefix
from loopwright.ir.loops.steps.loops import (
    Bind,
    Fuse,
    Peel,
    Reorder,
    Snake,
    Split,
    StoreTiles,
    Stream,
    Unroll,
    Vectorize,
)
from loopwright.ir.loops.steps.placement import Cache, CacheOutput, ComputeAt, Inline, Prefetch, Reuse
from loopwright.ir.loops.steps.products import Pack, Tensorize, Unscale
from loopwright.ir.loops.steps.rfactor import Rfactor

_ALL: Final[tuple[type[Step], ...]] = (
    Split, Fuse, Peel, Reorder, Bind, Unroll, Vectorize, Snake, Rfactor, Inline, Merge, RollUp, ComputeAt, ConsumeAt,
    Cache, CacheOutput, Reuse, Prefetch, Stream, StoreTiles, Pack, Unscale, Tensorize, Occupy, Persist, Prefix,
    Chunk, Outline,
)  # fmt: skip
STEPS: Final = {step.kind: step for step in _ALL}

__all__ = [
    "STEPS", "Bind", "Cache", "CacheOutput", "Chunk", "ComputeAt", "ConsumeAt", "Fuse", "Inline", "Merge", "Occupy",
    "Outline", "Pack", "Peel", "Persist", "Prefetch", "Prefix", "Reorder", "Reuse", "Rfactor", "RollUp", "Snake",
    "Split", "Step", "StoreTiles", "Stream", "Tensorize", "Unroll", "Unscale", "Vectorize",
]  # fmt: skip
