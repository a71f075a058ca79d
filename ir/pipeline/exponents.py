"""Reading an exponential as `f(a*x + b)`, where only `x` changes along a row.

For any finite `m`, it equals `f(a*(x - m)) * f(a*m + b)`. If `m` is the row's extreme, the first factor is at most 1,
and the second is the same for the whole row.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Final, NamedTuple

from loopwright.ir.algebra.dtypes import BFLOAT16, BOOL, FLOAT32, DType, promote
from loopwright.ir.algebra.expr import Const, Expr, Op, Param, convert, unconverted
from loopwright.ir.algebra.ops import ROUNDED
from loopwright.ir.algebra.patterns import is_normal, op
from loopwright.ir.algebra.reals import Real
from loopwright.ir.pipeline.centred_terms import Scale
from loopwright.ir.pipeline.rows import Row
from loopwright.ir.pipeline.scaled_extremes import as_scaled, rounded_once

_FAST_TYPE: Final = BFLOAT16
"""An `exp` of a narrow type is the hardware's approximation. Its value is still held in float32."""


@dataclass(frozen=True)
class Exponential:
    """A call of `exp`, `exp2` or `power`, with one choice of `x` in its exponent."""

    call: Op
    path: tuple[Expr, ...]
    """The nodes from the exponent down to `x`. Each is an affine function of the next."""
    slope: float
    """The constant factor of `a`. Its sign is the other one if the term divides by the call."""
    shift: float = 0.0
    """The part of `b` that is a constant, with the same sign."""
    scales: tuple[Scale, ...] = ()
    """The other factors of `a`, innermost first, such as a temperature. They read only inputs, and have any sign."""

    @property
    def x(self) -> Expr:
        return self.path[-1]

    @property
    def logarithm(self) -> float:
        """The natural logarithm of the base."""
        base = unconverted(self.call.operands[0])
        if self.call.name == "power" and isinstance(base, Const):
            return Real.of("log", base.value)
        return math.log(2) if self.call.name == "exp2" else 1.0

    @property
    def extreme(self) -> str:
        """The kind of reduction of `x` that finds the largest term, "max" or "min", if the scales are positive."""
        return "max" if self.slope * self.logarithm > 0 else "min"

    def relative(self, x: Expr, extreme: Expr, *, fast: bool, headroom: int) -> Expr:
        """Return `f(a*(x - extreme))`, divided by `2**headroom`.

        The subtraction comes first, since `a*x` can overflow where a mask is huge.
        """
        call = self._of_gap(rounded_once(unconverted(x)), _finite(extreme), fast=fast)
        if not headroom:
            return call
        assert call.name == "exp"
        exponent = op("subtract", convert(unconverted(call.operands[0]), FLOAT32), headroom * math.log(2))
        return Op(call.dtype, "exp", (convert(exponent, call.dtype),))

    def correction(self, dtype: DType, *, fast: bool) -> Expr:
        """Return the ratio by which `relative` changes when the extreme moves from parameter 0 to parameter 1."""
        before, after = Param(dtype, 0), Param(dtype, 1)
        ratio = self._of_gap(_finite(before), _finite(after), fast=fast)
        # A sum is still empty while its extreme is infinite, and a negative scale would make its factor infinite.
        return op("where", Op(BOOL, "isinf", (before,)), 1, ratio) if self.scales else ratio

    def at(self, x: Expr) -> Expr:
        """Return the user's own call with another value in the place of `x`."""
        value = x
        for node, inner in zip(self.path[-2::-1], self.path[:0:-1], strict=True):
            assert isinstance(node, Op)
            if node.name != "where":  # the next node is the same value, with its scale outside the mask
                operands = tuple(convert(value, each.dtype) if each is inner else each for each in node.operands)
                value = rounded_once(Op(node.dtype, node.name, operands))
        return Op(self.call.dtype, self.call.name, (*self.call.operands[:-1], convert(value, self.call.dtype)))

    def _of_gap(self, x: Expr, centre: Expr, *, fast: bool) -> Op:
        dtype, name, base, slope = self.call.dtype, self.call.name, self.call.operands[:-1], self.slope
        wide = promote(centre.dtype, dtype.held)
        if fast and dtype.held is FLOAT32:
            dtype, name, base, slope = dtype if dtype.is_narrow else _FAST_TYPE, "exp", (), slope * self.logarithm
        ends = convert(x, wide), convert(centre, wide)
        gap = op("subtract", *(ends if slope > 0 else ends[::-1]))
        for operation, scale in self.scales:
            gap = op(operation, gap, convert(scale, wide))
        exponent = gap if abs(slope) == 1 else op("multiply", gap, abs(slope))
        return Op(dtype, name, (*base, convert(exponent, dtype)))


def readings(call: Op, row: Row, *, divides: bool) -> list[Exponential]:
    """Return each way to read a call as `f(a*x + b)`, from the whole exponent as `x` to the innermost choice."""
    found = [Exponential(call, call.operands[-1:], -1.0 if divides else 1.0)]
    while step := _affine_step(found[-1].x, row):
        last = found[-1]
        slope, shift = last.slope * step.slope, last.shift + last.slope * step.shift
        if not is_normal(slope, call.dtype):
            break
        found.append(Exponential(call, (*last.path, step.inner), slope, shift, (*step.scales, *last.scales)))
    return found


class _Step(NamedTuple):
    """A node as an affine function of its operand `inner`. The other fields are as in `Exponential`."""

    inner: Expr
    slope: float = 1.0
    shift: float = 0.0
    scales: tuple[Scale, ...] = ()


def _affine_step(node: Expr, row: Row) -> _Step | None:
    """Read `node` as an affine function of its one operand that moves. A cast that rounds is not one."""
    if isinstance(node, Op) and node.name == "where" and (scaled := as_scaled(node)):
        masked, (operation, scale) = scaled
        return _Step(op(operation, masked, convert(scale, masked.dtype)))
    moving = [child for child in node.children if row.moves(child)]
    if not isinstance(node, Op) or len(moving) != 1 or not moving[0].dtype.is_float:
        return None
    inner, is_first = moving[0], moving[0] is node.operands[0]
    other = unconverted(node.operands[-1 if is_first else 0])
    number = other.value if isinstance(other, Const) else 0.0
    if node.name in ("convert", ROUNDED) or (node.name == "cast" and not node.dtype.is_narrow):
        return _Step(inner)
    if node.name == "negative":
        return _Step(inner, slope=-1.0)
    if node.name == "add":
        return _Step(inner, shift=number)
    if node.name == "subtract":
        return _Step(inner, shift=-number) if is_first else _Step(inner, slope=-1.0, shift=number)
    if node.name != "multiply" and not (node.name == "divide" and is_first):
        return None
    if isinstance(other, Const):
        return _Step(inner, slope=number if node.name == "multiply" else 1 / number) if number else None
    given = row.over_inputs(other)
    return _Step(inner, scales=(Scale(node.name, given),)) if given else None


def _finite(extreme: Expr) -> Expr:
    """Return the nearest finite number, so that an infinite term is never taken from an infinite extreme."""
    held = convert(extreme, extreme.dtype.held)
    largest = float(held.dtype.limits.max)
    return op("fmax", op("fmin", held, largest), -largest)
