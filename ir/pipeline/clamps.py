"""Reading an array whose edges repeat with one load, at a clamped index.

    where(i < 1, x[0], where(i < n + 1, x[i - 1], x[n - 1]))    becomes    x[clamp(i - 1)]

A pipeline keeps the pieces, whose gradients need no scatter. Kernels take the clamp: an image has nine pieces.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace

from loopwright.ir.algebra.dtypes import INT32, extremes
from loopwright.ir.algebra.expr import Const, Expr, IndexValue, Load, Op, constant, rewrite
from loopwright.ir.algebra.index import ZERO, Index, Lookup
from loopwright.ir.algebra.sizes import as_whole
from loopwright.ir.algebra.unknowns import largest
from loopwright.ir.pipeline.pipeline import Pipeline


@functools.lru_cache(maxsize=256)
def with_clamps(pipeline: Pipeline) -> Pipeline:
    """Return the pipeline with each choice between an array's edge and its inside as one read at a clamped index."""
    shapes = pipeline.shapes

    def clamping(node: Expr) -> Expr:
        match node:
            case Op(
                name="where",
                operands=(Op(name="less", operands=(IndexValue(index=index), Const(value=limit))), earlier, later),
            ):
                return _at_a_clamp(index - as_whole(limit), earlier, later, shapes) or node
        return node

    stages = tuple(replace(stage, body=rewrite(stage.body, clamping)) for stage in pipeline.stages)
    return pipeline if stages == pipeline.stages else replace(pipeline, stages=stages)


def clamped_index(lookup: Lookup) -> Index | None:
    """Return the index that a lookup only clamps to its axis, if `with_clamps` made it."""
    match lookup.value:
        case Op(name="maximum", operands=(IndexValue(index=index), Const(value=0))):
            return index
    return None


def unclamped(index: Index) -> Index:
    """Return an index as it is away from the edges."""
    return index.map(lambda leaf: clamped_index(leaf) if isinstance(leaf, Lookup) else None) if index.lookups else index


def _at_a_clamp(past: Index, earlier: Expr, later: Expr, shapes: Mapping[str, Sequence[int]]) -> Expr | None:
    """Return one read that is `earlier` where `past` is negative and else `later`, if they differ only in an edge."""
    if isinstance(earlier, Op) and isinstance(later, Op) and earlier.name == later.name == "convert":
        found = _at_a_clamp(past, earlier.operands[0], later.operands[0], shapes)
        return found and Op(earlier.dtype, "convert", (found,))
    if not (isinstance(earlier, Load) and isinstance(later, Load) and earlier.with_indices(later.at) is later):
        return None
    differing = [d for d, (first, second) in enumerate(zip(earlier.at, later.at, strict=True)) if first != second]
    if len(differing) != 1:
        return None
    (d,), extent = differing, shapes[later.tensor][differing[0]]

    def clamp(index: Index) -> Index:
        return Index({Lookup(Op(INT32, "maximum", (IndexValue(INT32, index), constant(0, INT32))), extent): 1})

    if past.reach + largest(extent) > extremes(INT32)[1]:
        return None
    # The inner piece may already be clamped at its other edge. No value from beyond an edge is used in any case.
    if earlier.at[d] == ZERO and later.at[d] in (past, clamp(past)):
        index = past
    elif later.at[d] == ZERO + (extent - 1) and earlier.at[d] in (past + extent, clamp(past + extent)):
        index = past + extent
    else:
        return None
    return later.with_indices((*later.at[:d], clamp(index), *later.at[d + 1 :]))
