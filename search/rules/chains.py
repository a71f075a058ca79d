"""The rewrite phase for a product that feeds a product. It decides which stages share their kernel, and prepares them.

    s = q @ k.mT                        s = q @ k.mT                   # cloned, if another kernel needs it too
    x = f(s)                            x = f(s)
    m = x.max(-1)               ->      m = x.max(-1)                  # read while it is still running
    p = exp(x - m)                      e = exp(x - m)
    p /= p.sum(-1)                      l, o = e.sum(-1), e @ v        # both follow the running maximum
    out = p @ v                         out = o / l

All maps between the products are inlined, the sums are rescaled, and what they then have in common is outlined again.
A reduction that the algebra cannot bring into the loop is left to a kernel of its own, with its own first products.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Final

from loopwright.ir.algebra.dtypes import BFLOAT16
from loopwright.ir.algebra.expr import Load
from loopwright.ir.hardware.instructions import MATRIX_UNITS, MatrixUnit
from loopwright.ir.loops.forest import LoopForest
from loopwright.ir.loops.steps.chaining import chained_read
from loopwright.ir.pipeline.common_parts import largest_common_part
from loopwright.ir.pipeline.pipeline import Pipeline
from loopwright.ir.pipeline.products import factors, operands, product_axes
from loopwright.ir.pipeline.rewrites import one_pass
from loopwright.ir.schedule.schedule import Schedule
from loopwright.search.rules.chain_finding import Link, first_sides, links_of, maps_between, row_statistics, still_holds
from loopwright.search.rules.chain_tiles import ChainSizes, fitting_tiles
from loopwright.search.rules.memory import is_stored_exactly
from loopwright.search.rules.operands import LEAST_REUSE_TO_PACK, packed
from loopwright.search.rules.structure import is_long
from loopwright.search.rules.tensor import LEAST_TERMS
from loopwright.search.rules.tiled_operands import Sides, suits_tma
from loopwright.search.tree.decisions import Choose, Chooser
from loopwright.support.errors import ScheduleError

WIDEST_BY_DEFAULT: Final = 512
"""With more columns, computing the first products again for each tile of them costs more than storing them."""


@dataclass(frozen=True)
class ProductChain:
    """The stages of one kernel, once they are rewritten."""

    name: str
    """The traced name of the last product, under which the kernel's decisions are posed."""
    root: str
    sides: Sides
    unit: MatrixUnit
    firsts: tuple[str, ...]
    followers: tuple[str, ...] = ()
    """The maps and reductions that run between the products."""

    @property
    def members(self) -> tuple[str, ...]:
        return *self.firsts, *self.followers, self.root

    def inputs(self, nests: LoopForest) -> set[str]:
        """Return the tensors that the kernel reads and does not make."""
        return {source for name in self.members for source in nests[name].stage.sources} - {*self.members}


def choose_chains(schedule: Schedule, chooser: Chooser) -> tuple[Schedule, list[ProductChain]]:
    """Pose `chain`, `instruction` and `merge` for each product that could take its left factor from registers."""
    links, chains = list(links_of(_as_it_stands(schedule.nests), schedule.target)), list[ProductChain]()
    while links:
        link, taken = links.pop(0), {name for chain in chains for name in chain.members}
        choose, nests = chooser(f"{link.root}."), schedule.nests
        if (inlined := _with_maps_inlined(schedule, link, taken)) is None:
            continue
        sizes = ChainSizes.of(inlined.nests, link.root, link.sides, link.firsts)
        units = [unit for unit in link.sides.units if fitting_tiles(sizes, unit, schedule.target)]
        pays = nests[link.root].stage.points >= LEAST_TERMS and link.sides.columns.extent <= WIDEST_BY_DEFAULT
        if units and choose("chain", [True, False], pays):
            schedule, chain = _chained(inlined, link, units, links, taken, chooser)
            chains.append(chain)
    return schedule, chains


def _as_it_stands(nests: LoopForest) -> Pipeline:
    """Return the pipeline with the stages that earlier rewrites have left."""
    stages = tuple(nest.stage for nest in nests)
    is_same = stages == nests.pipeline.stages
    return nests.pipeline if is_same else replace(nests.pipeline, stages=stages, outputs=nests.outputs)


def _with_maps_inlined(schedule: Schedule, link: Link, taken: Collection[str]) -> Schedule | None:
    """Inline all that is as large as the first products. Return None if some of it must be stored, or is `taken`."""
    if any(name in taken for name in (link.root, *link.firsts, *(step.stage for step in link.regrouping))):
        return None
    try:
        schedule = functools.reduce(Schedule.then, link.regrouping, schedule)
        nests = schedule.nests
        if not still_holds(nests, link) or any(nests[name].is_shaped for name in link.firsts):
            return None
        between = maps_between(nests, link.firsts)
        if any(map(nests.is_output, (*link.firsts, *between))):
            return None
        while name := between.pop(0) if between else _square_map(schedule.nests, link):
            # An earlier chain counts on finding its operands in memory.
            if name in taken or any(reader.name in taken for reader in schedule.nests.readers(name)):
                return None
            schedule = schedule.inline(name)
        schedule = _with_joins_apart(schedule, link)
    except ScheduleError:
        return None
    return None if is_long(schedule.stage(link.root)) else schedule


def _with_joins_apart(schedule: Schedule, link: Link) -> Schedule:
    """Where a first product is one piece of a longer row, as beside an attention sink, reduce that piece on its own."""
    nests, pieces = schedule.nests, dict[str, tuple[int, int]]()
    for first, reader in ((nests[name].stage, x.stage) for name in link.firsts for x in nests.readers(name)):
        at = next(load.at for load in reader.loads if load.tensor == first.name)
        for index, axis in zip(at, first.axes, strict=True) if reader.reduce_axes else ():
            along, start = reader.summed_axis, -index.constant
            if index.terms == {along: 1} and 0 <= start <= along.extent - axis.extent and along.extent == reader.depth:
                pieces[reader.name] = start, start + axis.extent
    if all(stop - start == nests[name].stage.depth for name, (start, stop) in pieces.items()):
        return schedule
    for name, (start, stop) in pieces.items():
        schedule = schedule.separate(name, start, stop)
    return schedule


def _square_map(nests: LoopForest, link: Link) -> str | None:
    """Return a map that the root reads along both its rows and its terms, such as a mask or a bias by distance."""
    for load in nests[link.root].stage.loads:
        made = nests.by_name.get(load.tensor)
        if (
            made
            and not (made.stage.reducer or made.stage.sink)
            and {link.sides.rows, link.sides.depth} <= load.variables
        ):
            return made.name
    return None


def _chained(
    schedule: Schedule, link: Link, units: Sequence[MatrixUnit], later: list[Link], taken: set[str], chooser: Chooser
) -> tuple[Schedule, ProductChain]:
    """Rewrite the stages of one kernel. A link that is merged into it is removed from `later`."""
    choose = chooser(f"{link.root}.")
    unit = _choose_unit(schedule.nests, link, units, choose)
    schedule = _with_operands_ready(schedule, link, unit)
    schedule, chain = _with_statistics(
        schedule, ProductChain(link.root, link.root, link.sides, unit, link.firsts), taken
    )
    for other in later if chain.root == link.root and not chain.followers else ():
        if both := _merged(schedule, chain, other, taken):
            if choose("merge_products", [True, False], True):
                schedule, chain = both
                later.remove(other)
            break
    return _with_shared_parts(*_with_own_firsts(schedule, chain))


def _tiled_operands(nests: LoopForest, link: Link) -> list[tuple[str, int, Sides]]:
    """Return the operands that go through shared memory, each as its product's name, its number and that one's axes."""
    root = nests[link.root].stage
    found = [(link.root, n, link.sides) for n, x in enumerate(operands(root)) if link.sides.columns in x.variables]
    for name in link.firsts:
        sides = first_sides(nests, nests[name].stage, root, link.sides)
        assert sides is not None
        found += [(name, number, sides) for number in range(len(operands(nests[name].stage)))]
    return found


def _choose_unit(nests: LoopForest, link: Link, units: Sequence[MatrixUnit], choose: Choose) -> MatrixUnit:
    """Pose `instruction`. The default is `wgmma`, unless it needs a copy of an operand that is hardly reused.

    Rows that one `mma` covers, as in decoding, take that too. They only stream memory, and small blocks stream best.
    """
    tiled = ((nests[name].stage, number, sides) for name, number, sides in _tiled_operands(nests, link))
    stored = [(stage, sides, x) for stage, n, sides in tiled if is_stored_exactly(nests, x := operands(stage)[n])]
    is_worth_it = link.sides.rows.extent >= LEAST_REUSE_TO_PACK or all(suits_tma(nests, *each) for each in stored)
    names, has_many_rows = [unit.primitive.value for unit in units], link.sides.rows.extent > units[-1].rows
    return MATRIX_UNITS[choose("instruction", names, names[0] if is_worth_it and has_many_rows else names[-1])]


def _with_operands_ready(schedule: Schedule, link: Link, unit: MatrixUnit) -> Schedule:
    """Pack each operand that is computed, or that lies where the TMA cannot fetch it for `wgmma`.

    One that is only a view of an earlier stage, as a head is of a projection, is rounded in that stage's own shape. The
    kernel that computes the stage can then store the copy.
    """
    tiled, viewers = _tiled_operands(schedule.nests, link), dict[str, dict[str, None]]()
    for name, number, _ in tiled:
        operand = operands(schedule.stage(name))[number]
        if isinstance(operand, Load) and not (
            is_stored_exactly(schedule.nests, operand) or _is_whole(schedule, operand)
        ):
            viewers.setdefault(operand.tensor, {})[name] = None
    for tensor, (name, *others) in viewers.items():
        schedule = schedule.cache_input(name, tensor, others=others, rounded=True)
    for name, number, sides in tiled:
        nests, stage = schedule.nests, schedule.stage(name)
        operand = operands(stage)[number]
        if not is_stored_exactly(nests, operand) or (
            unit.is_asynchronous and not suits_tma(nests, stage, sides, operand)
        ):
            schedule = packed(schedule, name, number, sides)
    return schedule


def _is_whole(schedule: Schedule, load: Load) -> bool:
    """Whether each index of a load is just an axis that runs over the whole of its dimension."""
    pairs = zip(load.at, schedule.nests.shape(load.tensor), strict=True)
    return all(extent == 1 or (index.as_var and index.as_var.extent == extent) for index, extent in pairs)


def _with_statistics(schedule: Schedule, chain: ProductChain, taken: Collection[str]) -> tuple[Schedule, ProductChain]:
    """Bring the reductions of whole rows into the kernel, and rescale the sums that wait for them.

    One that cannot follow is left out, and the rest are tried again. If the root cannot, all are left out.
    """

    def statistics(nests: LoopForest, root: str, left_out: Collection[str]) -> list[str]:
        return [x for x in row_statistics(nests, nests[root].stage, chain.sides, chain.firsts) if x not in left_out]

    left_out = set(taken)
    has_wide_range = any(factor.dtype is BFLOAT16 for factor in factors(schedule.stage(chain.root)))
    while found := statistics(schedule.nests, chain.root, left_out):
        waiting = {name for name in (*found, chain.root) if any(schedule.nests.reads_from(name, x) for x in found)}
        new, origins = _rescaled(
            schedule, [*(found if waiting else ()), *(waiting & {chain.root})], headroom=has_wide_range
        )
        root = next((name for name, origin in origins.items() if origin == chain.root), chain.root)
        inside = statistics(new.nests, root, left_out)
        stuck = [origins.get(name, name) for name in (*inside, root) if _waits(new.nests, name, inside)]
        if not stuck:
            return new, replace(chain, root=root, followers=tuple(inside))
        left_out.update(stuck if set(stuck) <= set(found) else found)
    return schedule, chain


def _rescaled(schedule: Schedule, names: Sequence[str], *, headroom: bool) -> tuple[Schedule, dict[str, str]]:
    """Rescale those of the stages that allow it. Also return the name that each running sum had before."""
    origins = {}
    for name in names:
        running = schedule.nests.new_name(None, f"{name}_running")
        with suppress(ScheduleError):
            schedule = schedule.rescale(name, fast=True, headroom=headroom)
            origins[running] = name
    return schedule, origins


def _waits(nests: LoopForest, name: str, statistics: Collection[str]) -> bool:
    """Whether a stage needs the end of one of `statistics`, other than of a maximum that it can follow."""
    nest = nests[name]
    followed = nest.correction.extreme if nest.correction else None
    needed = {load.tensor for load in nest.stage.loads if load is not followed}
    return not (needed | nests.upstream(needed)).isdisjoint(statistics)


def _merged(
    schedule: Schedule, chain: ProductChain, other: Link, taken: Collection[str]
) -> tuple[Schedule, ProductChain] | None:
    """Return the chain with `other` as a second field of its root, if both take the same tiles of a first product."""
    common = set(chain.firsts) & set(other.firsts)
    if not common or other.sides != chain.sides or (inlined := _with_maps_inlined(schedule, other, taken)) is None:
        return None
    nests = inlined.nests
    roots = nests[chain.root].stage, nests[other.root].stage
    reads = {(name, chained_read(nests, nests[name].stage, root)) for name in common for root in roots}
    if len(reads) > len(common) or len({factor.dtype for root in roots for factor in factors(root)}) > 1:
        return None
    if nests.reads_from(other.root, chain.root) or factors(roots[0]) == factors(roots[1]):
        return None
    try:
        merged = _with_operands_ready(inlined, other, chain.unit).merge(other.root, chain.root)
    except ScheduleError:
        return None
    firsts = tuple(name for name in merged.nests.by_name if name in (*chain.firsts, *other.firsts))
    sizes = ChainSizes.of(merged.nests, chain.root, chain.sides, firsts)
    return (merged, replace(chain, firsts=firsts)) if fitting_tiles(sizes, chain.unit, schedule.target) else None


def _with_own_firsts(schedule: Schedule, chain: ProductChain) -> tuple[Schedule, ProductChain]:
    """Give the kernel a clone of each first product that other kernels read too."""
    firsts = []
    for name in chain.firsts:
        readers = [reader.name for reader in schedule.nests.readers(name)]
        inside = [reader for reader in readers if reader in (*chain.followers, chain.root)]
        if inside == readers:
            firsts.append(name)
        else:
            firsts.append(schedule.nests.new_name(None, f"{name}_clone"))
            schedule = _with_passes_apart(schedule.clone(name, inside), name)
    return schedule, replace(chain, firsts=tuple(firsts))


def _with_passes_apart(schedule: Schedule, name: str) -> Schedule:
    """Where only reductions are left to read a first product, give a clone to each that needs a pass of its own."""
    nests = schedule.nests
    readers = [reader.stage for reader in nests.readers(name)]
    if all(reader.reduce_axes and not product_axes(reader) for reader in readers):
        for reader in readers:
            earlier = [other for other in readers if nests.reads_from(reader.name, other.name)]
            if earlier and not any(one_pass(other, reader) for other in earlier):
                schedule = schedule.clone(name, [reader.name])
    return schedule


def _with_shared_parts(schedule: Schedule, chain: ProductChain) -> tuple[Schedule, ProductChain]:
    """Make a stage of each value that several of the kernel's stages compute, so that it is computed once."""
    names = [*chain.followers, chain.root]
    while common := largest_common_part([schedule.stage(name) for name in names], {*chain.firsts, *names}):
        names.append(schedule.nests.new_name(None, f"{common.stage}_part"))
        schedule = schedule.outline(*common)
    return schedule, replace(
        chain, followers=tuple(x for x in schedule.nests.by_name if x in names and x != chain.root)
    )


def stored_inputs(nests: LoopForest, chain: ProductChain) -> set[str]:
    """Return the inputs that must not be inlined: operands, and floats that every row would compute again."""
    along_terms = {
        x.tensor for x in nests[chain.root].stage.loads if x.dtype.is_float and chain.sides.depth in x.variables
    }
    return along_terms.union(*(nests[name].stage.sources for name in chain.firsts))
