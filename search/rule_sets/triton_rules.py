"""The default rules, narrowed to the schedules that Triton can express and compiles well.

The search times Loopwright's CUDA of a schedule, and not Triton's code. So a choice is left out if Triton would ignore
it, since it would only spend the budget, or if Triton would spill its tile, which the search could not see.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Final

from loopwright.codegen.triton.limits import require_target
from loopwright.ir.algebra.dtypes import FLOAT32
from loopwright.ir.hardware.target import WARP_LANES
from loopwright.ir.loops.forest import LoopForest
from loopwright.ir.pipeline.products import factors
from loopwright.ir.pipeline.stage import Stage
from loopwright.ir.schedule.schedule import Schedule
from loopwright.search import rules
from loopwright.search.rule_sets.triton_chains import with_narrowed_chains
from loopwright.search.rules.product import product_rule
from loopwright.search.rules.scan import scan_rule
from loopwright.search.rules.stream import stream_rule
from loopwright.search.rules.structure import is_along_rows, is_read_once, powers, state_bytes
from loopwright.search.rules.tensor import tensor_rule
from loopwright.search.rules.transpose import transpose_rule
from loopwright.search.tree.decisions import C, Choose, Chooser, default_among, nearest
from loopwright.support.errors import ExportError
from loopwright.support.limits import LONGEST_CHAIN

MAX_THREAD_WORDS: Final = 64
MAX_BLOCK_WORDS: Final = 32768
"""The most 32-bit words of a tile that a thread and a block hold.

The other half of the registers is left for what they compute from it.
"""
LONG_ROW: Final = 2048
"""From this many terms on, a row gets a block to itself unless it is only reduced."""
MAX_FMA_THREADS: Final = 128
"""A product without tensor cores takes so many registers that only one larger block would fit on an SM."""

_FIXED: Final[dict[str, object]] = {
    "peel": 0, "parked": 0, "across": "loop", "loads": "staged", "streamed": "none", "persist": False,
    "resident": False, "whole_rows": False, "prefetch_fragments": False,
}  # fmt: skip
"""The decisions of which Triton can express only one answer."""
_FIXED_REWRITES: Final[dict[str, object]] = {"method": "dense", "scale_blocks": False, "sum_integers": False}
_IGNORED: Final = frozenset({"occupancy", "prefix", "order", "store", "engine", "prefetch"})
"""Triton's compiler decides these, so they keep their defaults."""
_MOST_WITH_TF32: Final = {"BK": 32, "slots": 3}
"""Lower limits for TF32 products, since rounding their operands takes extra shared memory."""
_POWERS_OF_TWO: Final = frozenset({"reduce_warps", "unroll", "warpgroups", "BN"})


def derive(schedule: Schedule, chooser: Chooser) -> Schedule:
    """The part of Loopwright's space that exports to Triton."""
    require_target(schedule.pipeline, schedule.target)
    # The rules then offer no row that only a cluster could hold.
    target = schedule.target.with_clusters_up_to(1)
    start = Schedule(schedule.pipeline, target)
    chooser = with_narrowed_chains(start, _with_fixed_rewrites(chooser))
    derived = rules.derive(start, chooser, own=[_rule], groups_stencils=False, asks_own_about_chains=False)
    return functools.reduce(Schedule.then, derived.steps, schedule)


def _with_fixed_rewrites(chooser: Chooser) -> Chooser:
    """Leave each scatter an ordinary reduction, and each scale on its factor.

    `require_target` has refused the scatters that are too large for that.
    """

    def choosing(prefix: str) -> Choose:
        def choose(name: str, choices: Iterable[C], default: C) -> C:
            return chooser(prefix)(name, [x for x in choices if x == _FIXED_REWRITES.get(name, x)], default)

        return choose

    return choosing


def _rule(schedule: Schedule, name: str, choose: Choose) -> Schedule | None:
    """Apply the first default rule that takes the stage, with narrowed choices.

    The rules for packed rows and for stencils are left out, since they manage shared memory themselves.
    """
    nests, stage = schedule.nests, schedule.nests[name].stage
    kinds = (
        (scan_rule, _Scan), (tensor_rule, _Product), (product_rule, _Product), (transpose_rule, _Narrowed),
        (stream_rule, _Stream),
    )  # fmt: skip
    return next(filter(None, (rule(schedule, name, kind(choose, nests, stage)) for rule, kind in kinds)))


@dataclass
class _Narrowed:
    """Poses one stage's decisions with fewer choices."""

    choose: Choose
    nests: LoopForest
    stage: Stage
    answers: dict[str, Any] = field(default_factory=dict)

    def __call__(self, name: str, choices: Iterable[C], default: C) -> C:
        offered = list(choices)
        if name in _FIXED:
            offered = [choice for choice in offered if choice == _FIXED[name]]
        elif name in _IGNORED:
            offered = [default_among(name, offered, default)] if offered else []
        elif name in _POWERS_OF_TWO:
            offered = [choice for choice in offered if int(choice).bit_count() == 1]
        if not offered:
            raise ExportError(f"Triton cannot express stage {self.stage.name!r}: {self.obstacle(name)}")
        self.answers[name] = answer = self.choose(name, self.suitable(name, offered), default)
        return answer

    def suitable(self, name: str, choices: list[Any]) -> Sequence[Any]:
        return choices

    def obstacle(self, name: str) -> str:
        return f"none of its choices of {name!r} is open to it"

    def sized(self, name: str, choice: int) -> Callable[[str], int]:
        """Return a function that gives a decision's answer, supposing that `name` is `choice`.

        Later decisions count as 1.
        """
        return lambda wanted: choice if wanted == name else int(self.answers.get(wanted, 1))


def _within(choices: Sequence[C], excess: Callable[[C], float]) -> list[C]:
    """Return the choices whose `excess` over a limit is at most 1, or else those with the least excess."""
    bound = max(1, min(map(excess, choices)))
    return [choice for choice in choices if excess(choice) <= bound]


class _Stream(_Narrowed):
    def suitable(self, name: str, choices: list[Any]) -> Sequence[Any]:
        if name == "hold":
            fits = self._row_words() <= MAX_BLOCK_WORDS
            return [place for place in choices if place == "again" or (place == "register" and fits)] or choices
        if name in ("lanes", "row_warps", "rows") and self._has_a_block_for_each_row():
            return [max(choices) if name == "lanes" else min(choices)]
        if self.answers.get("hold") == "register" and name in ("lanes", "reduce_warps", "row_warps", "rows"):
            return _within(choices, lambda choice: self._held_excess(name, choice))
        if name in ("rows", "unroll"):
            return _within(choices, lambda choice: self._looped_excess(name, choice))
        return choices

    def _has_a_block_for_each_row(self) -> bool:
        """Return whether each row needs its own block.

        With several long rows in a tile, only a plain reduction is fast.
        """
        is_plain = "hold" not in self.answers and len(self.stage.body) == 1
        return not is_plain and self.stage.depth >= LONG_ROW and is_along_rows(self.nests, self.stage)

    def _streams(self) -> int:
        return sum(max(1, x.dtype.bytes // 4) for x in self.stage.loads if is_read_once(self.stage, x)) or 1

    def _row_words(self) -> int:
        return powers(self.stage.depth)[-1] * self._streams()

    def _held_excess(self, name: str, choice: int) -> float:
        """Return the size of a row that is held in registers, over the most that fits."""
        size, is_inner = self.sized(name, choice), is_along_rows(self.nests, self.stage)
        rows_of_warp = WARP_LANES // size("lanes") if is_inner else size("lanes") * size("vector")
        words = self._row_words() * min(rows_of_warp, powers(self.stage.size)[-1]) * size("rows")
        per_thread = 0 if name == "lanes" else words / (size("reduce_warps") * WARP_LANES)
        return max(per_thread / MAX_THREAD_WORDS, words * size("row_warps") / MAX_BLOCK_WORDS)

    def _looped_excess(self, name: str, choice: int) -> float:
        """Return the size of a looped tile over the most that fits. Each element has a state as well as its loads."""
        size = self.sized(name, choice)
        words = size("vector") * size("rows") * size("unroll") * (self._streams() + state_bytes(self.stage) // 4)
        threads = size("reduce_warps") * size("row_warps") * WARP_LANES
        return max(words / MAX_THREAD_WORDS, words * threads / MAX_BLOCK_WORDS)


class _Scan(_Narrowed):
    def suitable(self, name: str, choices: list[Any]) -> Sequence[Any]:
        if name == "unroll":
            words = self.answers["vector"] * (len(self.stage.loads) + state_bytes(self.stage) // 4)
            return _within(choices, lambda choice: choice * words / MAX_THREAD_WORDS)
        if self.stage.terms > LONGEST_CHAIN and name in ("vector", "lanes", "scan_warps"):
            # One block takes the whole of it, so only the widest tiles keep the chain of carries short enough.
            is_along = name == "scan_warps" or is_along_rows(self.nests, self.stage)
            return [max(choices) if is_along else min(choices)]
        return choices

    def obstacle(self, name: str) -> str:
        return f"a scan of {self.stage.terms} terms needs blocks that wait for each other's totals"


class _Product(_Narrowed):
    def suitable(self, name: str, choices: list[Any]) -> Sequence[Any]:
        if name == "instruction" and not self.stage.body[0].dtype.is_float:
            return ["none"]
        if name in ("TM", "TN"):
            return _within(choices, lambda choice: choice / 8)
        if name in ("BN", "BM") and "TM" in self.answers:
            height = self.answers["TM"] * WARP_LANES // self.answers["lanes"]
            threads = (height if name == "BN" else self.answers["BN"]) / (self.answers["TM"] * self.answers["TN"])
            return _within(choices, lambda choice: choice * threads / MAX_FMA_THREADS)
        if name == "BK" and "TM" in self.answers:  # `tl.dot` takes no fewer, and is slow to compile for more
            return [nearest(choices, 16)]
        if name in _MOST_WITH_TF32 and "TM" not in self.answers and factors(self.stage)[0].dtype is FLOAT32:
            return _within(choices, lambda choice: choice / _MOST_WITH_TF32[name])
        return choices
