"""The directives of a reduction's state.

Threads that share a reduction each leave a partial state in shared memory. If there are more than a warp's, a second
`rfactor` has each lane add up those of its column, so that no thread combines more than 32.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from loopwright.codegen.halide.folds import can_factor, state_widths
from loopwright.codegen.halide.history import refusal
from loopwright.codegen.halide.loops import Loops, Site, Writer, dense_box
from loopwright.codegen.halide.tiers import Scheduled, moving
from loopwright.ir.hardware.target import WARP_LANES
from loopwright.ir.loops.layout import Digit, Owner


class _State(NamedTuple):
    func: str
    factored: Mapping[str, str]
    """The Var of each reduction loop for whose iterations it keeps separate states."""


class Reduction:
    def __init__(self, writer: Writer, done: Scheduled) -> None:
        self._writer, self._done, self._nest = writer, done, done.nest
        self._own = moving(done.tiers.own)
        self._tile = [loop for loop in moving(done.tiers.inner) if not done.nest.reduces(loop)]
        """The loops over the results that a thread accumulates side by side."""

    def schedule(self, func: str, together: Site) -> None:
        """Schedule the state `func`. `together` is the innermost site that a whole block reaches together."""
        done, whole = self._done, _State(func, {})
        site, shared = done.sites[-1][1], [loop for loop in done.tiers.threads if self._nest.reduces(loop)]
        if not shared:
            self._accumulate(whole, site)
            return
        per_thread = self._factored(whole, shared, "per_thread")
        staged, thread = self._staged(per_thread, together)
        done.leave_threads()
        done.enter(done.tiers.threads, Site(staged.func, thread, True))
        self._accumulate(per_thread, done.enter_each(staged, self._own, True))
        lanes = [loop for loop in shared if loop.owner is Owner.LANE]
        if lanes and math.prod(loop.extent for loop in shared) > WARP_LANES:
            per_lane = self._factored(whole, lanes, "per_lane")
            staged, thread = self._staged(per_lane, together)
            last = Site(staged.func, [thread, *staged.of(self._own)][-1], True)
            self._combine(per_lane, [loop for loop in shared if loop not in lanes], last)
            shared = lanes
        self._combine(whole, shared, site)

    def _factored(self, state: _State, loops: Sequence[Digit], word: str) -> _State:
        names, shaping, variables = self._writer.names, self._done.shaping, dict(state.factored)
        for loop in reversed(loops):
            variables[loop.name] = names.variable(loop.name, [*shaping.axes.values(), *variables.values()])
        pairs = [f"{shaping.domain[loop.name]}, {variables[loop.name]}" for loop in reversed(loops)]
        listed = pairs[0] if len(pairs) == 1 else f"[{', '.join(f'({pair})' for pair in pairs)}]"
        func = self._writer.script.define(names.new(self._nest.name, word), f"{state.func}.update().rfactor({listed})")
        return _State(func, variables)

    def _bound(self, state: _State, loops: Sequence[Digit]) -> None:
        """Bound those of `loops` that have a tail. Halide would cut it off, and their extents must stay constant."""
        tails = {var for guard in self._nest.guards(reduces=True) for var in guard.value.variables}
        for loop in loops:
            if self._nest.var(loop) in tails:
                self._writer.script.add(state.func, "bound", state.factored[loop.name], 0, loop.extent)

    def _boxed(self, state: _State, pure: Sequence[Digit], *, update: bool = False, whole: str | None = None) -> Loops:
        """Return the loops of a Func that is computed over the results which the loops `pure` visit."""
        nest, shaping = self._nest, self._done.shaping
        box = dense_box(nest, shaping.axes, pure)
        if box is None:
            step = shaping.culprit([loop.name for loop in pure], nest.name)
            raise refusal(step, "it keeps partial results for whole boxes, and these loops do not fill one")
        arguments = [*reversed(list(state.factored.values())), *shaping.axes.values()]
        is_exact = nest.place is None and not nest.guards(reduces=False)
        loops = Loops(self._writer, state.func, arguments, is_exact=is_exact, update=update, whole=whole)
        loops.take(state.factored)
        loops.cover(box)
        loops.fix(pure)
        return loops

    def _staged(self, state: _State, together: Site) -> tuple[Loops, str]:
        """Wrap a state in a Func in shared memory, so that the state itself stays in registers.

        Return the wrapper's loops, and the Var of its loop over threads.
        """
        done, nest, script, last = self._done, self._nest, self._writer.script, self._own + self._tile
        threads = [loop for loop in done.tiers.threads if loop.name in state.factored or not nest.reduces(loop)]
        func = script.define(self._writer.names.new(state.func, "shared"), f"{state.func}.in_()")
        script.add(func, "compute_at", together.func, together.variable)
        pure = [loop for loop in threads + last if not nest.reduces(loop)]
        loops = self._boxed(state._replace(func=func), pure, whole=None if nest.place else done.vector)
        thread = loops.threads(threads)
        loops.order([thread, *loops.of(last)])
        loops.mark(last, done.vector)
        done.shared += [(width, math.prod(x.extent for x in threads + last)) for width in state_widths(nest.stage)]
        return loops, thread

    def _accumulate(self, state: _State, site: Site) -> None:
        """Schedule the sum of one thread's terms. Each element of a vector of terms gets a state of its own."""
        done, nest = self._done, self._nest
        inner = [loop for loop in done.tiers.inner if loop.is_long or nest.reduces(loop)]
        if apart := [x for x in inner if x.name in nest.factored or (x.name == done.vector and nest.reduces(x))]:
            per_slot = self._factored(state, apart, "per_slot")
            self._bound(per_slot, apart)
            self._combine(state, apart, site)
            state = per_slot
        done.reader = state.func
        done.enter_each(self._in_registers(state, inner, site), inner, True)

    def _combine(self, state: _State, loops: Sequence[Digit], site: Site) -> None:
        self._in_registers(state, [*(loop._replace(owner=Owner.REGISTER) for loop in loops), *self._tile], site)

    def _in_registers(self, state: _State, inner: Sequence[Digit], site: Site) -> Loops:
        """Schedule both definitions of one thread's state, and return the update's loops."""
        done, nest = self._done, self._nest
        folding = {
            x.name: done.shaping.domain[x.name] for x in inner if nest.reduces(x) and x.name not in state.factored
        }
        vector = None if done.vector in folding else done.vector
        self._writer.script.add(state.func, "compute_at", site.func, site.variable)
        if nest.guards(reduces=False) or (nest.place and nest.place.region):
            box = dense_box(nest, done.shaping.axes, self._tile) or {}
            self._writer.bound_storage(state.func, {x: math.prod(loop.extent for loop in box[x]) for x in box})
        self._boxed(state, self._tile).mark([loop for loop in inner if loop.name not in folding], vector)
        update = self._boxed(state, self._tile, update=True)
        update.take(folding)
        update.order(update.of(inner), always=len(inner) > 1 and can_factor(nest.stage))
        update.mark(inner, vector)
        return update
