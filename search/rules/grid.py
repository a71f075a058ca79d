"""What the rules for products share: assigning tiles to blocks, and placing the consumers of each tile.

for each part of the depth, in a block:                  # if `split` > 1; a second launch adds the parts
    for each batch, group of row tiles, column tile, row tile in the group and batch `abreast`, in a block:
        for each block of a cluster:                     # if `cluster` is not "none"
            for each column tile:                        # here instead, if one block is to `sweep` the columns
                for each step along the depth:
                    ...                                  # the tiler's own loops
                the consumers of this tile
"""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Final, NamedTuple

from loopwright.ir.algebra.index import Var
from loopwright.ir.hardware.target import MAX_THREAD_REGISTERS, SM_REGISTERS, Target
from loopwright.ir.loops.forest import LoopForest
from loopwright.ir.pipeline.stage import Stage
from loopwright.ir.plan.footprint import footprint
from loopwright.ir.schedule.schedule import Schedule
from loopwright.search.rules.fusion import Consumer, fusable_consumers
from loopwright.search.rules.shaping import carve, fused, ordered, spread
from loopwright.search.rules.structure import powers
from loopwright.search.rules.whole_rows import WholeRows
from loopwright.search.tree.decisions import Choose
from loopwright.support.integers import ceil_div

MAX_GROUP: Final = 32
"""The most row tiles that consecutive blocks take before they move to the next column tile."""
GROUP_ROWS: Final = 2048
"""About this many rows at a time make the tiles that run together a square, which asks least of L2."""
MAX_ABREAST: Final = 256
CLUSTER_BLOCKS: Final = 2
"""The blocks of a cluster, which share one operand's tiles. Larger clusters leave SMs idle."""
FEWEST_STEPS_A_PART: Final = 8
"""By default, each part of a split sum has at least this many steps, so that its software pipeline fills."""
MAX_SPLIT_WAVES: Final = 8
"""A sum is not split into more blocks than this for each SM."""
MOST_PADDING_SHARE: Final = 32
"""A ragged last group may add one empty tile in this many."""
FEWEST_TILES_TO_SHARE: Final = 16
"""With fewer column tiles than this, a partial state for each tile costs too little for blocks to sweep shares."""
SWEEP_SLACK: Final = 1.03
"""Ways to share a sweep whose last block ends within this factor of the best count as equally fast."""
OVERESTIMATED_REGISTERS: Final = 24
"""The compiler can often do with this many fewer registers than the estimate, so such occupancies are offered too."""


@dataclass(frozen=True)
class Tiles:
    """A block makes `height` rows of `width` columns, and takes `step` terms along `depth` at a time."""

    stage: Stage
    rows: Var
    columns: Var
    depth: Var
    height: int
    width: int
    step: int

    @property
    def down(self) -> int:
        """The number of tiles along the rows."""
        return ceil_div(self.rows.extent, self.height)

    @property
    def across(self) -> int:
        """The number of tiles along the columns."""
        return ceil_div(self.columns.extent, self.width)

    def length(self, axis: Var) -> int:
        """Return how far a step's tile reaches along the rows, the columns or the depth."""
        return {self.rows: self.height, self.columns: self.width, self.depth: self.step}[axis]

    @property
    def batch(self) -> list[Var]:
        """The axes along which there are several products."""
        return [axis for axis in self.stage.axes if axis not in (self.rows, self.columns)]

    @property
    def count(self) -> int:
        """The number of tiles in the whole product."""
        return self.stage.size // (self.rows.extent * self.columns.extent) * self.down * self.across

    @property
    def steps(self) -> int:
        """The number of steps in one tile's whole sum."""
        return self.stage.depth // self.depth.extent * ceil_div(self.depth.extent, self.step)


class Grid(NamedTuple):
    """How a product's tiles are assigned to blocks."""

    following: Sequence[Consumer]
    """The consumers that run in the product's kernel."""
    split: int
    """The number of blocks that share each tile's sum."""
    sweeps: bool
    """Whether one block goes through all the columns, because a consumer reduces over them."""
    cluster: str
    """The side along which the blocks of a cluster lie: "rows", "columns" or "none"."""
    group: int
    """How many row tiles run together, and so share the columns' operand in L2."""
    has_whole_rows: bool
    """Whether a tile spans the axis that the consumers reduce over, so that each reduction ends within its tile."""
    sweep_parts: int = 1
    """How many blocks share a sweep, if the rows alone cannot fill the card. A second launch combines their states."""
    abreast: int = 1
    """How many batches go through their tiles side by side. See `choose_abreast`."""


class Loops(NamedTuple):
    """The names by which a tiler finds the loops that `deal` made."""

    stage: str
    """The stage that has the loops. If the sum is split, it is the stage of the partial sums."""
    tile: str
    """The innermost of the loops that pick a tile."""
    step: str
    """The loop over the steps along the depth."""


def possible_consumers(nests: LoopForest, stage: Stage, target: Target | None = None) -> list[Consumer]:
    """Return the stages that can run in the product's kernel, whatever its tiles.

    Reductions over the product's results are among them only if those results then never reach memory.
    """
    found = fusable_consumers(nests, stage, 1, crossing=True, target=target)
    inside = {consumer.stage.name for consumer in found}
    whole = [stage.name, *(consumer.stage.name for consumer in found if not consumer.reduces_across)]
    if any(nests.is_output(name) or not inside >= {r.name for r in nests.readers(name)} for name in whole):
        return [consumer for consumer in found if not consumer.reduces_across]
    return found


def folded_axes(following: Sequence[Consumer]) -> set[str]:
    """Return the names of the product's axes that some consumer reduces over."""
    reducing = ((f.frame, {axis.name for axis in f.stage.reduce_axes}) for f in following if f.reduces_across)
    return {axis for frame, folded in reducing for axis, own in frame.items() if own in folded}


def choose_grid(
    nests: LoopForest,
    tiles: Tiles,
    target: Target,
    resident: int,
    choose: Choose,
    *,
    may_cluster: bool = False,
    may_reduce_across: bool = True,
    fewest_parts: int = 1,
    splits_evenly: bool = False,
    whole: WholeRows | None = None,
) -> Grid:
    """Pose `split`, `fuse`, `sweep`, `sweep_parts`, `cluster` and `group`.

    `resident` blocks of such tiles would fill an SM. The sum is split into at least `fewest_parts`, which are equal if
    it `splits_evenly`. With `whole`, it is not split, and those consumers are fused.
    """
    count, at_once = tiles.count, target.sms * resident
    splits = [1] if whole else _splits(tiles, target, fewest_parts, evenly=splits_evenly)
    split = choose("split", splits, max(1, min(at_once // count, tiles.steps // FEWEST_STEPS_A_PART)))

    if whole:
        following = list(whole.consumers)
    else:
        following = possible_consumers(nests, tiles.stage, target) if split == 1 else []
        following = [consumer for consumer in following if may_reduce_across or not consumer.reduces_across]
        following = following if following and choose("fuse", [True, False], True) else []
    folded = folded_axes(following)
    may_sweep = folded == {tiles.columns.name} and tiles.across > 1
    fills = count // tiles.across >= target.sms
    may_share = not fills and tiles.across >= FEWEST_TILES_TO_SHARE and count >= 2 * at_once
    sweeps = may_sweep and choose("sweep", [True, False], fills or may_share)
    sweep_parts = _choose_sweep_parts(tiles, at_once, choose) if sweeps and may_share else 1

    cluster = _choose_cluster(tiles, target, folded, choose) if may_cluster else "none"
    is_one_wave = sweeps or count * split <= at_once
    group = 1 if is_one_wave else _choose_group(tiles, cluster, choose)
    abreast = choose_abreast(tiles, target.sms, choose) if _gathers_batches(tiles) and not is_one_wave else 1
    return Grid(following, split, sweeps, cluster, group, whole is not None, sweep_parts, abreast)


def _splits(tiles: Tiles, target: Target, fewest: int, *, evenly: bool) -> list[int]:
    """Return the numbers of parts that the sum may have: its divisors, or powers of two and those that fill waves."""
    steps = tiles.steps
    most = min(steps // 2, MAX_SPLIT_WAVES * target.sms // tiles.count)
    if evenly:
        fewest = next(n for n in range(fewest, steps + 1) if steps % n == 0)
        counts = {n for n in range(2, most + 1) if steps % n == 0}
    else:
        counts = {*powers(steps), *(target.sms * blocks // tiles.count for blocks in (1, 2, 3, 4))}
    return [fewest, *sorted(n for n in counts if fewest < n <= most)]


def _choose_cluster(tiles: Tiles, target: Target, folded: Container[str], choose: Choose) -> str:
    """Pose `cluster`. Its blocks may lie along a side that has several tiles, and that no consumer reduces over."""
    sides = {"rows": (tiles.rows, tiles.down), "columns": (tiles.columns, tiles.across)}
    free = {side: count for side, (axis, count) in sides.items() if count > 1 and axis.name not in folded}
    if not free:
        return "none"
    even = (side for side, count in free.items() if count % CLUSTER_BLOCKS == 0 and tiles.count >= target.sms)
    offered = ["none", *free] if target.cluster_blocks >= CLUSTER_BLOCKS else ["none"]
    return choose("cluster", offered, next(even, "none"))


def _choose_group(tiles: Tiles, cluster: str, choose: Choose) -> int:
    """Pose `group`. Where a cluster lies along the rows, it counts as one tile."""
    pair = CLUSTER_BLOCKS if cluster == "rows" else 1
    down = ceil_div(tiles.down, pair)
    groups = [n for n in range(1, min(down, MAX_GROUP if tiles.across > 1 else 1) + 1) if down % n == 0]
    if len(groups) < 3 and tiles.across > 1:  # with so few divisors, also offer groups that end in empty tiles
        groups += [n for n in range(2, MAX_GROUP // 2 + 1) if 0 < -down % n <= down // MOST_PADDING_SHARE]
    return choose("group", sorted(groups), max(1, GROUP_ROWS // (tiles.height * pair)))


def _gathers_batches(tiles: Tiles) -> bool:
    """Whether an array says which matrix each batch reads, so that batches far apart may read the same one."""
    lookups = (lookup for load in tiles.stage.loads for index in load.at for lookup in index.lookups)
    return any(lookup.variables and lookup.variables <= set(tiles.batch) for lookup in lookups)


def _choose_sweep_parts(tiles: Tiles, at_once: int, choose: Choose) -> int:
    """Pose `sweep_parts`, among the numbers that fill whole waves of `at_once` blocks.

    Of the fastest, the default has about `GROUP_ROWS` rows in a wave, so that their operand stays in L2.
    """
    sweeps = tiles.count // tiles.across
    shares = {ceil_div(tiles.across, at_once * waves // sweeps) for waves in range(1, MAX_SPLIT_WAVES + 1)}
    counts = {ceil_div(tiles.across, share): share for share in sorted(shares, reverse=True)}
    times = {parts: ceil_div(sweeps * parts, at_once) * share for parts, share in counts.items()}
    fastest = [parts for parts, time in times.items() if time <= SWEEP_SLACK * min(times.values())]
    default = min(fastest, key=lambda parts: abs(parts - at_once * tiles.height / GROUP_ROWS))
    return choose("sweep_parts", sorted({1, *counts}), default)


def choose_abreast(tiles: Tiles, wanted: int, choose: Choose) -> int:
    """Pose `abreast`, around the `wanted` number of batches that go through their tiles side by side.

    Batches that gather the same matrix then read it together, and from L2. And where tiles are of uneven length, the
    last batch's longest one no longer starts late, and ends long after all the rest.
    """
    counts, whole = {1}, 1
    for axis in reversed(tiles.batch):
        counts |= {whole * n for n in range(2, min(axis.extent, MAX_ABREAST) + 1) if axis.extent % n == 0}
        whole *= axis.extent
    fitting = max(1, min(MAX_ABREAST, wanted))
    fewer, default, more = (
        max(n for n in counts if n <= max(1, most)) for most in (fitting // 2, fitting, 2 * fitting)
    )
    return choose("abreast", sorted({1, fewer, default, more}), default) if len(counts) > 1 else 1


def _batch_loops(schedule: Schedule, tiles: Tiles, abreast: int) -> tuple[Schedule, list[str], list[str]]:
    """Return the loops over batches that go outside those over tiles, and the ones that go inside them."""
    outer, inner = tiles.batch, list[str]()
    while abreast > 1 and abreast >= outer[-1].extent:
        abreast //= outer[-1].extent
        inner.insert(0, outer.pop().name)
    if abreast > 1:
        schedule, inner = schedule.split(tiles.stage.name, outer[-1].name, abreast, "abreast"), ["abreast", *inner]
    return schedule, [axis.name for axis in outer], inner


def deal(schedule: Schedule, tiles: Tiles, grid: Grid, inner: Sequence[str]) -> tuple[Schedule, Loops]:
    """Order the loops around a tile, and bind them to blocks. `inner` names the loops within one step, in order."""
    stage, name, rows, columns = tiles.stage, tiles.stage.name, tiles.rows.name, tiles.columns.name
    if grid.cluster != "none":
        schedule = schedule.split(name, rows if grid.cluster == "rows" else columns, CLUSTER_BLOCKS, "rank")
    schedule = carve(schedule, name, rows, [("in_group", grid.group)])
    schedule, batch, abreast = _batch_loops(schedule, tiles, grid.abreast)
    blocks = [*batch, rows] if grid.sweeps and grid.sweep_parts == 1 else [*batch, rows, columns]
    if grid.sweep_parts > 1:
        schedule = schedule.split(name, columns, ceil_div(tiles.across, grid.sweep_parts), "swept")
    if grid.group > 1:
        blocks.append("in_group")
    blocks += abreast
    picking = blocks if grid.cluster == "none" else [*blocks, "rank"]
    if grid.sweeps:
        picking = [*picking, "swept" if grid.sweep_parts > 1 else columns]
    summing = [*(axis.name for axis in stage.reduce_axes if axis != tiles.depth), tiles.depth.name]
    # Fused with an axis of length 1, a split's tail would no longer be the sum's own.
    apart = [axis.name for axis in stage.reduce_axes if grid.split > 1 and axis != tiles.depth and not axis.is_long]
    summing = [loop for loop in summing if loop not in apart]
    schedule, step = fused(ordered(schedule, name, [*picking, *apart, *summing, *inner]), name, summing, "k_outer")
    assert step is not None
    schedule = spread(schedule, name, [*((loop, "block") for loop in blocks), ("rank", "cluster")])
    if grid.split == 1:
        return schedule, Loops(name, picking[-1], step)
    schedule = schedule.split(name, step, ceil_div(tiles.steps, grid.split), "k_step")
    schedule = schedule.reorder(name, [step, *picking]).rfactor(name, step, "block")
    return schedule, Loops(schedule.nests[name].stage.sources[0], picking[-1], "k_step")


def followed(schedule: Schedule, grid: Grid, loops: Loops) -> Schedule:
    """Place the fused consumers after each tile's sum."""
    for consumer in grid.following:
        schedule = schedule.consume_at(consumer.stage.name, loops.stage, loops.tile)
    return schedule


def persisted(schedule: Schedule, loops: Loops, workers: int) -> tuple[Schedule, Loops]:
    """Have `workers` blocks, or clusters, take the tiles in turn. That may replace the loop that picks a tile."""
    schedule = schedule.persist(loops.stage, workers)
    nest = schedule.nests[loops.stage]
    if any(loop.name == loops.tile for loop in nest.loops):
        return schedule, loops
    return schedule, loops._replace(tile=nest.persistent[1].name)


def occupied(schedule: Schedule, stage: str, most: int, comfort: int, choose: Choose) -> Schedule:
    """Pose `occupancy`, among the numbers of blocks that fit on an SM. By default, `comfort` registers stay free."""
    target = schedule.target
    taken = footprint(schedule.nests, stage, target)
    fitting = target.resident_blocks(taken.threads, taken.shared_bytes, taken.registers - OVERESTIMATED_REGISTERS)
    comfortable = SM_REGISTERS // (taken.threads * min(MAX_THREAD_REGISTERS, taken.registers + comfort))
    return schedule.occupy(stage, choose("occupancy", range(1, max(1, min(fitting, most)) + 1), max(1, comfortable)))


def named(schedule: Schedule, stage: str, choose: Choose, default: str = "none") -> Schedule:
    """Pose `prefix`, the start of the kernel's name.

    NVIDIA's assembler orders a kernel's instructions differently if its name has "cutlass" in it.
    """
    prefix = choose("prefix", ["none", "cutlass"], default) if schedule.target.takes_hints else "none"
    return schedule if prefix == "none" else schedule.prefix(stage, prefix)
