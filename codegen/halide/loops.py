"""Directives that shape the loops of one definition of a Func."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Final, NamedTuple

from loopwright.codegen.halide.names import Names
from loopwright.ir.algebra.unknowns import possibly
from loopwright.ir.loops.layout import Digit, Owner
from loopwright.ir.loops.nest import Nest

_MOST_OUTER_BLOCKS: Final = 65535
"""The most blocks in the second and third dimensions of a grid."""
_GRID_DIMENSIONS: Final = 3
_LONGEST_CHAIN: Final = 100
"""The most characters in a line of chained directives."""
COPY_THREADS: Final = 256
"""The threads of a block that clears or copies an array."""
GUARD: Final = "guard"
SHIFT: Final = "shift"
"""The files' names for two of Halide's tail strategies."""


class Script:
    """A list of statements. Consecutive directives for the same Func or update are chained."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._subject = ""

    def add(self, subject: str, directive: str, *arguments: object) -> None:
        call = f".{directive}({', '.join(map(str, arguments))})"
        if subject == self._subject and len(self.lines[-1] + call) <= _LONGEST_CHAIN:
            self.lines[-1] += call
        else:
            self.lines.append(subject + call)
        self._subject = subject

    def define(self, func: str, value: str) -> str:
        self.extend([f"{func} = {value}"])
        return func

    def extend(self, lines: Sequence[str]) -> None:
        self.lines += lines
        self._subject = ""


class Cut(NamedTuple):
    """With a `factor`, the loop `new` is split off `old`. Without, the loops `old` are fused into it."""

    old: tuple[str, ...]
    new: str
    factor: int = 0
    divides: bool = True
    shifts: bool = False
    """Whether a last tile that does not fit is moved inwards, in place of a guard."""


def with_whole_tiles(cuts: Sequence[Cut], extents: Mapping[str, int]) -> list[Cut]:
    """Return cuts that give the same loops, with the last tile of each of these axes moved inwards.

    Under a guard, Halide finds no constant size for what is computed in a tile. It then keeps a thread's values in
    global memory, and may ask for more shared memory than there is.
    """
    cuts = list(cuts)
    for axis, extent in extents.items():
        splits = list(itertools.takewhile(lambda cut: cut.factor, (cut for cut in cuts if axis in cut.old)))
        size = math.prod(cut.factor for cut in splits)
        if size < extent and extent % size:
            # The whole tile is cut first, and what is left of it after the inner loops is the outermost.
            tile = splits[-1].new
            inner = [Cut((tile,), cut.new, cut.factor) for cut in splits[:-1]]
            first, others = cuts.index(splits[0]), [cut for cut in cuts if cut not in splits]
            cuts = [*others[:first], Cut((axis,), tile, size, divides=False, shifts=True), *inner, *others[first:]]
    return cuts


class Site(NamedTuple):
    """A loop in which another Func can be computed."""

    func: str
    variable: str
    in_thread: bool


class Writer(NamedTuple):
    names: Names
    script: Script
    gpu: Script
    """The directives that only a GPU target takes. They come last, and change no loop's shape."""

    def bound_storage(self, func: str, extents: Mapping[str, int]) -> None:
        """State the size of a thread's buffer. Where Halide cannot prove it constant, it would use global memory."""
        for variable, extent in extents.items():
            if possibly(extent > 1):
                self.script.add(func, "bound_storage", variable, extent)


class Loops:
    """The loops of one definition of a Func. `variables` maps the nest's name for each loop to Halide's."""

    def __init__(
        self,
        writer: Writer,
        func: str,
        arguments: Sequence[str],
        *,
        is_exact: bool,
        update: bool = False,
        whole: str | None = None,
        over_domain: bool = False,
    ) -> None:
        """Start from one loop for each of `arguments`.

        If `is_exact`, Halide's extents are the nest's. The loop `whole` is known to divide the region, whatever Halide
        can prove. With `over_domain`, all the loops are RVars.
        """
        self.func, self.variables = func, dict[str, str]()
        self._writer, self._is_exact, self._subject = writer, is_exact, f"{func}.update()" if update else func
        self._taken, self._present = set(arguments), list(arguments)
        self._open = set(arguments)
        """The loops whose extents Halide infers."""
        self._reducing: set[str] = set()
        self._whole, self._over_domain, self.has_tail = whole, over_domain, False

    def do(self, directive: str, *arguments: object) -> None:
        self._writer.script.add(self._subject, directive, *arguments)

    def allow(self, directive: str) -> None:
        """Add the directive that lets RVars run in parallel. It must come before they are bound."""
        self._writer.gpu.add(self._subject, directive)

    def _new(self, loop: str) -> str:
        names = self._writer.names
        variable = names.reduction_variable(loop) if self._over_domain else names.variable(loop, self._taken)
        self._taken.add(variable)
        return variable

    def _split(self, outer: str, loop: str, factor: int, divides: bool = True, *, shifts: bool = False) -> str:
        inner, strategy = self._new(loop), SHIFT if shifts or loop == self._whole else GUARD
        tail = [] if factor == 1 or (divides and self._is_exact) else [strategy]
        self.do("split", outer, outer, inner, factor, *tail)
        self.has_tail = self.has_tail or bool(tail)
        self._present.insert(self._present.index(outer) + 1, inner)
        return inner

    def _fused(self, variables: Sequence[str], loop: str) -> str:
        """Fuse `variables`, which are listed outermost first, and return the new Var."""
        *outers, inner = variables
        fused = self._new(loop) if outers else inner
        self._present[self._present.index(inner)] = fused
        if not self._open.isdisjoint(variables):
            self._open.add(fused)
        for outer in reversed(outers):
            self.do("fuse", inner, outer, fused)
            self._present.remove(outer)
            inner = fused
        return fused

    def _unit(self, loop: str) -> str:
        """Add a loop that runs once. Halide cannot reorder after a split of `outermost`, so that is the last resort."""
        if pure := [each for each in self._present if each not in self._reducing]:
            return self._split(pure[0], loop, 1)
        variable = self._new(loop)
        self.do("split", "outermost", "outermost", variable, 1)
        self._present.insert(0, variable)
        return variable

    def reserve(self, variables: Iterable[str]) -> None:
        """Keep new loops from taking these names.

        A loop of an update could otherwise be mistaken for one of the first definition.
        """
        self._taken.update(variables)

    def take(self, variables: Mapping[str, str]) -> None:
        """Add loops whose extents are fixed: RVars, and the Vars that `rfactor` made of them."""
        self.variables.update(variables)
        new = [variable for variable in variables.values() if variable not in self._present]
        self._present += new
        self._reducing.update(new)
        self._taken.update(variables.values())
        self._open.difference_update(variables.values())

    def replay(self, first: Mapping[str, str], cuts: Sequence[Cut]) -> None:
        variables = dict(first)
        for cut in cuts:
            if cut.factor:
                variables[cut.new] = self._split(
                    variables[cut.old[0]], cut.new, cut.factor, cut.divides, shifts=cut.shifts
                )
            else:
                variables[cut.new] = self._fused([variables.pop(loop) for loop in cut.old], cut.new)
        self.variables.update(variables)

    def cover(self, box: Mapping[str, Sequence[Digit]]) -> None:
        """Cut each Var into the loops that run along it, which are given innermost first."""
        for variable, digits in box.items():
            for digit in digits[:-1]:
                self.variables[digit.name] = self._split(variable, digit.name, digit.extent)
            self.variables.update({digit.name: variable for digit in digits[-1:]})

    def fix(self, loops: Sequence[Digit]) -> None:
        """Give constant extents to the loops that are not serial, whatever region Halide infers."""
        for loop in () if self._is_exact else loops:
            if loop.owner is not Owner.SERIAL and self.variables[loop.name] in self._open:
                self.variables[loop.name] = self._split(self.variables[loop.name], loop.name, loop.extent)

    def of(self, loops: Sequence[Digit]) -> list[str]:
        return [self.variables[loop.name] for loop in loops]

    def fused(self, loops: Sequence[Digit], name: str) -> str:
        """Return the Var of one loop over all of `loops`, which runs once if there are none."""
        return self._fused(self.of(loops), name) if loops else self._unit(name)

    def blocks(self, loops: Sequence[Digit]) -> list[str]:
        fits = len(loops) <= _GRID_DIMENSIONS and all(loop.extent <= _MOST_OUTER_BLOCKS for loop in loops[:-1])
        grid = (self.of(loops) if fits else [self._fused(self.of(loops), "block")]) or [self._unit("block")]
        self._writer.gpu.add(self._subject, "gpu_blocks", *reversed(grid))
        return grid

    def threads(self, loops: Sequence[Digit]) -> str:
        """Fuse `loops` into one loop over threads, and return its Var.

        Halide sizes each dimension of a block by the largest extent that any Func has in it, so only one is used.
        """
        thread = self.fused(loops, "thread")
        self._writer.gpu.add(self._subject, "gpu_threads", thread)
        return thread

    def order(self, variables: Sequence[str], *, grid: int = 0, always: bool = False) -> None:
        """Put `variables` in this order, outermost first.

        Loops that are left out run once, and go just inside the first `grid` loops.
        """
        others = [variable for variable in self._present if variable not in variables]
        wanted = [*variables[:grid], *others, *variables[grid:]]
        if len(wanted) > 1 and (always or wanted != self._present):
            self.do("reorder", *reversed(wanted))
        self._present = wanted

    @property
    def innermost(self) -> str:
        return self._present[-1]

    def mark(self, loops: Sequence[Digit], vector: str | None) -> None:
        for loop in loops:
            if loop.owner is Owner.REGISTER and loop.is_long:
                self.do("vectorize" if loop.name == vector else "unroll", self.variables[loop.name])

    def spread_evenly(self, threads: int) -> None:
        """Give each thread one point. This is for a copy of which the schedule knows nothing."""
        self.variables["point"] = self._fused(list(self._present), "point") if self._present else self._unit("point")
        self.replay(self.variables, [Cut(("point",), "thread", threads, divides=False)])
        self.blocks([Digit("point", "", 1)])
        self.threads([Digit("thread", "", threads)])


def dense_box(nest: Nest, axes: Mapping[str, str], loops: Sequence[Digit]) -> dict[str, list[Digit]] | None:
    """Return for each Var the `loops` that run along it, innermost first.

    Return None unless they visit each point of a box once.
    """
    box, placed = dict[str, list[Digit]](), list[Digit]()
    for axis in nest.stage.axes:
        strides = {loop: nest.point[axis].stride(nest.var(loop)) for loop in loops}
        digits = sorted((loop for loop in loops if strides[loop] != 0), key=lambda loop: abs(strides[loop] or 0))
        if any(abs(strides[loop] or 0) != math.prod(d.extent for d in digits[:n]) for n, loop in enumerate(digits)):
            return None
        box[axes[axis.name]] = digits
        placed += digits
    return box if sorted(placed) == sorted(loops) else None
