"""Avoiding a fault of NVIDIA's assembler: when it joins two integer maxima or minima, it drops an operand's minus sign.

The optimiser finds both negations and maxima in many spellings. So if a pipeline could have both, each value that could
be either is shielded: it is ORed with a zero that the compiler cannot know. An XOR would not do, since two of them
could cancel. Each printer has its own source of that zero.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Final

from loopwright.ir.algebra.expr import Const, Expr, IndexValue, Op, walk
from loopwright.ir.algebra.ops import MASK_AND_FLIP, MULTIPLY_ADD_PAIR, PACK_PAIR, REPEAT_BITS
from loopwright.ir.algebra.unknowns import possibly
from loopwright.ir.pipeline.clamps import with_clamps
from loopwright.ir.pipeline.pipeline import Pipeline

_CHOOSING: Final = ("maximum", "minimum", "fmax", "fmin", "where")
_ON_WORDS: Final = (*PACK_PAIR.values(), *MULTIPLY_ADD_PAIR.values(), MASK_AND_FLIP, REPEAT_BITS)
_NEVER_NEGATING: Final = (*_CHOOSING, "add", "bitwise_and", "bitwise_or", "convert", "cast", *_ON_WORDS)


def is_at_risk(pipeline: Pipeline) -> bool:
    """Return whether a pipeline could have both an integer negation and an integer maximum or minimum."""
    folding = (x for stage in pipeline.stages if stage.reducer for x in stage.reducer.combine + stage.reducer.finish)
    if are_at_risk([*(x for stage in pipeline.stages for x in stage.body), *folding]):
        return True
    # Kernels read an edge pad at a clamped index, which is a maximum and a minimum, and a flip negates that index.
    indices = (index for stage in pipeline.stages for load in stage.loads for index in load.at)
    return (
        any(possibly(step < 0) for index in indices for step in index.terms.values())
        and with_clamps(pipeline) != pipeline
    )


def are_at_risk(roots: Sequence[Expr]) -> bool:
    """Return the same for some expressions, such as those of one kernel. The assembler joins nothing across kernels."""
    values = walk(roots)
    return any(map(_may_be_a_negation, values)) and any(map(_may_be_an_extreme, values))


def needs_shield(value: Expr) -> bool:
    """Return whether a value must be shielded, in a pipeline that is at risk."""
    return _may_be_a_negation(value) or _may_be_an_extreme(value)


def _may_be_an_extreme(value: Expr) -> bool:
    return isinstance(value, Op) and value.dtype.kind == "int" and value.name in _CHOOSING


def _may_be_a_negation(value: Expr) -> bool:
    if isinstance(value, IndexValue):
        return possibly(value.index.low < 0)
    if not (isinstance(value, Op) and value.dtype.kind == "int"):
        return False
    is_mask = value.name == "where" and all(isinstance(side, Const) for side in value.operands[1:])  # as -1 or 0
    return is_mask or value.name not in _NEVER_NEGATING
