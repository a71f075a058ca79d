"""A nest's loops in the order that Halide needs, and the places among them where other Funcs can be computed."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from loopwright.codegen.halide.folds import can_factor
from loopwright.codegen.halide.history import Shaping
from loopwright.codegen.halide.loops import Loops, Site
from loopwright.ir.loops.forest import LoopForest
from loopwright.ir.loops.layout import Digit, Owner
from loopwright.ir.loops.nest import Nest


class Tiers(NamedTuple):
    """A nest's loops in five groups, outermost first."""

    blocks: list[Digit]
    outer: list[Digit]
    """The serial loops that the whole block runs together."""
    threads: list[Digit]
    own: list[Digit]
    """Each thread's own loops, outside any reduction."""
    inner: list[Digit]
    """Each thread's loops from the first that reduces."""

    @staticmethod
    def of(nest: Nest, loops: Sequence[Digit], in_thread: bool) -> Tiers:
        """Group `loops`. Those that run once go outside, or they would hide a tail's guard from a placed producer."""
        once = [x for x in loops if x.extent == 1 and x.owner is not Owner.BLOCK and not nest.folds(x)]
        loops = [*(x._replace(owner=Owner.SERIAL) for x in once), *(x for x in loops if x not in once)]
        blocks, warps, lanes = ([x for x in loops if x.owner is o] for o in (Owner.BLOCK, Owner.WARP, Owner.LANE))
        rest = [loop for loop in loops if loop.owner is not Owner.BLOCK]
        shared = next((n for n, x in enumerate(rest) if x.owner is not Owner.SERIAL or nest.folds(x)), len(rest))
        shared = 0 if in_thread else shared
        serial = [loop for loop in rest[shared:] if not loop.owner.is_parallel]
        first = next((n for n, loop in enumerate(serial) if nest.reduces(loop)), len(serial))
        return Tiers(blocks, rest[:shared], warps + lanes, serial[:first], serial[first:])


@dataclass
class Scheduled:
    """A nest whose directives are being written, and what the stages that are placed in it need to know."""

    nest: Nest
    shaping: Shaping
    tiers: Tiers
    vector: str | None
    sites: list[tuple[frozenset[Digit], Site]] = field(default_factory=list)
    """The places where other Funcs can be computed, outermost first, each with the loops around it."""
    reader: str = ""
    """The Func whose update takes the terms."""
    shared: list[tuple[int, int]] = field(default_factory=list)
    """Its buffers in shared memory: the bytes of an element, and how many there are."""

    def enter(self, loops: Sequence[Digit], site: Site) -> Site:
        around = self.sites[-1][0] if self.sites else frozenset()
        self.sites.append((around.union(moving(loops)), site))
        return site

    def enter_each(self, func: Loops, loops: Sequence[Digit], in_thread: bool) -> Site:
        for loop in loops:
            self.enter([loop], Site(func.func, func.variables[loop.name], in_thread))
        return self.sites[-1][1]

    def leave_threads(self) -> None:
        self.sites = [(loops, site) for loops, site in self.sites if not site.in_thread]

    def site_of(self, depth: int, memory: str | None) -> Site | None:
        """Return the site inside the first `depth` loops, and for registers inside those over threads too."""
        around = {*self.nest.loops[:depth], *self.tiers.blocks}
        if memory == "register":
            around.update(self.tiers.threads)
        wanted = {loop for tier in self.tiers for loop in moving(tier) if loop in around}
        kinds = {"register": [True], "shared": [False]}.get(memory or "", [False, True])
        found = (s for kind in kinds for loops, s in self.sites[::-1] if loops == wanted and s.in_thread == kind)
        return next(found, None)


def moving(loops: Sequence[Digit]) -> list[Digit]:
    return [loop for loop in loops if loop.is_long]


def safe_vector(nests: LoopForest, nest: Nest) -> str | None:
    """Return the nest's vector loop if Halide can vectorize it. Otherwise the loop is only unrolled.

    Halide's CUDA back end can fail on a pair, an odd width, or a tail.
    """
    if nest.vector is None:
        return None
    loop, tails, inner = nest.loop(nest.vector), _loops_with_tails(nest), nest
    while inner.place and not nest.reduces(loop):  # a parent's tail cuts the region that Halide computes
        parent = nests[inner.place.parent]
        tails |= {loop.name} if inner.place.region and _loops_with_tails(parent) else _loops_with_tails(parent)
        inner = parent
    is_whole = loop.extent > 2 and loop.extent.bit_count() == 1 and loop.name not in tails
    return loop.name if is_whole and (can_factor(nest.stage) or not nest.folds(loop)) else None


def _loops_with_tails(nest: Nest) -> set[str]:
    guards = (*nest.guards(reduces=False), *nest.guards(reduces=True))
    return {var.name for guard in guards for var in guard.value.variables}
