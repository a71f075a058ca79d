"""Which reads can lie outside their arrays, as those of joins and pads do, and so need a boundary condition.

The value that is read out there is discarded, but Halide's bounds inference refuses the read. So an array in global
memory is read through a Func that repeats its edges. A stage that is inlined or placed is instead computed beyond its
edges, and the condition moves on to what it reads. Its box then has the same size in every tile, as Halide needs.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from loopwright.ir.pipeline.pipeline import Pipeline


class Edges(NamedTuple):
    clamped: dict[str, set[int]]
    """For each array or stored stage that is read outside its shape, the dimensions along which that happens."""
    reads: set[tuple[str, str]]
    """Each stage that makes such a read, with the tensor that it reads."""
    overhanging: set[str]
    """The stages that are computed beyond their edges."""

    @staticmethod
    def of(pipeline: Pipeline, moved: Collection[str], uneven: Collection[str]) -> Edges:
        """Find them, given the stages that are inlined or placed in others.

        Halide overestimates how far the boxes of the `uneven` tensors reach, so all their reads count as outside.
        """
        shapes, edges = pipeline.shapes, Edges({}, set(), set())
        for stage in reversed(pipeline.stages):
            unbounded = set(stage.axes if stage.name in edges.overhanging else ())
            for load in stage.loads:
                at = enumerate(zip(load.at, shapes[load.tensor], strict=True))
                outside = {d for d, (x, extent) in at if x.low < 0 or x.high >= extent or unbounded & set(x.leaves)}
                outside = set(range(len(load.at))) if load.tensor in uneven else outside
                if outside and load.tensor in moved:
                    edges.overhanging.add(load.tensor)
                elif outside:
                    edges.clamped.setdefault(load.tensor, set()).update(outside)
                    edges.reads.add((stage.name, load.tensor))
        return edges
