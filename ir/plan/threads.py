"""Which lane, warp and block runs each iteration of a kernel's parallel loops.

An owner's loops form a mixed-radix number, outermost first. A stage placed in a loop shares that iteration's threads
with its parent's inner loops. Whichever of them needs fewer threads is replicated on the rest.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from loopwright.ir.algebra.index import Guard, Index, Var, below
from loopwright.ir.algebra.unknowns import largest
from loopwright.ir.hardware.target import MAX_BLOCK_THREADS, MAX_GRID_BLOCKS, WARP_LANES
from loopwright.ir.loops.forest import LoopForest
from loopwright.ir.loops.layout import Digit, Owner
from loopwright.ir.loops.nest import Nest
from loopwright.ir.plan.nodes import HARDWARE
from loopwright.support.errors import ScheduleError


class ThreadMap:
    """A kernel's numbers of warps and blocks, and the value of each parallel loop in terms of the hardware's."""

    def __init__(self, nests: LoopForest, root: Nest) -> None:
        self._nests = nests
        self.strides: dict[Var, int] = {}
        """How many lanes, warps or blocks apart the iterations of each parallel loop are."""
        self._owners: dict[Var, Owner] = {}
        counts = {owner: self._need(root, owner) for owner in (Owner.LANE, Owner.WARP, Owner.CLUSTER, Owner.BLOCK)}
        lanes, self.warps, self.cluster_blocks = counts[Owner.LANE], counts[Owner.WARP], counts[Owner.CLUSTER]
        self.blocks = counts[Owner.BLOCK] * self.cluster_blocks
        if lanes > WARP_LANES:
            raise ScheduleError(f"its loops take {lanes} lanes, but a warp has {WARP_LANES}; bind some to warps")
        if self.warps * WARP_LANES > MAX_BLOCK_THREADS:
            raise ScheduleError(f"a block would have {self.warps * WARP_LANES} threads, over {MAX_BLOCK_THREADS}")
        if largest(self.blocks) > MAX_GRID_BLOCKS:
            raise ScheduleError(f"the grid would have {self.blocks} blocks, over {MAX_GRID_BLOCKS}")
        counts[Owner.LANE] = WARP_LANES
        self.hardware = {owner: Var(owner.value, count, HARDWARE) for owner, count in counts.items()}
        self.values: dict[Var, Index] = {
            var: self.hardware[self._owners[var]].index // stride % var.extent for var, stride in self.strides.items()
        }

    def _need(self, nest: Nest, owner: Owner) -> int:
        """Return how many lanes, warps or blocks a nest takes with its children, and note its loops' strides."""
        children: dict[int, list[Nest]] = {}
        for child in self._nests.children(nest.name):
            assert child.place is not None
            children.setdefault(child.place.depth, []).append(child)
        team = 1
        for depth in range(len(nest.loops), -1, -1):
            if depth in children:
                needs = {nest.name: team, **{child.name: self._need(child, owner) for child in children[depth]}}
                team = max(needs.values())
                if any(team % need for need in needs.values()):
                    listed = ", ".join(f"{name!r} {need}" for name, need in needs.items())
                    raise ScheduleError(f"stages that share {owner}s must each take a divisor of the most: {listed}")
            if depth and nest.loops[depth - 1].owner is owner:
                var = nest.var(nest.loops[depth - 1])
                self.strides[var], self._owners[var] = team, owner
                team *= var.extent
        return team

    @property
    def thread(self) -> Index:
        return self.hardware[Owner.WARP].index * WARP_LANES + self.hardware[Owner.LANE].index

    def lane_distances(self, nest: Nest, loops: Sequence[Digit]) -> list[int]:
        """Return the XOR masks by which the lanes of these loops differ, from the nearest to the furthest."""
        bits = ((loop, bit) for loop in reversed(loops) for bit in range(loop.extent.bit_length() - 1))
        return [self.strides[nest.var(loop)] << bit for loop, bit in bits]

    def distinct(self, nest: Nest, owner: Owner) -> list[Var]:
        """Return the loops of `owner`, in and around `nest`, whose iterations hold different results."""
        around = self._nests.around(nest.place.parent, nest.place.depth) if nest.place else []
        own = [nest.var(loop) for loop in nest.loops if loop.owner is owner and loop.stride and not nest.reduces(loop)]
        return [var for var, its_owner in around if its_owner is owner] + own

    def one_writer(
        self, nest: Nest, owners: Collection[Owner] = (Owner.CLUSTER, Owner.WARP, Owner.LANE)
    ) -> tuple[Guard, ...]:
        """Return guards that pick one from each set of threads that hold the same result."""
        guards: list[Guard] = []
        for owner in owners:
            number, low = self.hardware[owner], 1
            spans = sorted((self.strides[var], var.extent) for var in self.distinct(nest, owner))
            for stride, extent in (*spans, (number.extent, 1)):
                guards += below(number.index // low % (stride // low), 1)
                low = stride * extent
        return tuple(guards)
