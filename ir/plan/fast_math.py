"""The cheaper forms of divisions and exponentials that a statement may use, and dropping operations that do nothing."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Final

from loopwright.ir.algebra.dtypes import FLOAT32
from loopwright.ir.algebra.expr import (
    Const,
    Expr,
    Op,
    constant,
    convert,
    rewrite,
    unconverted,
    walk,
)
from loopwright.ir.algebra.index import Var
from loopwright.ir.algebra.ops import (
    DIVIDE_BY_INVARIANT,
    JUMPING,
    QUICK_DIVIDE,
    QUICK_EXP2,
    ROUNDED,
    STRAIGHT_DIVIDE,
    TIMES_RECIPROCAL,
)
from loopwright.ir.algebra.unknowns import is_fixed, magnitude, surely
from loopwright.ir.loops.forest import LoopForest
from loopwright.ir.pipeline.stage import Stage

_LARGEST_EXACT_EXPONENT: Final = 125
"""Up to it, a power of two and its reciprocal are both normal numbers in float32."""
BINARY_LOGARITHMS: Final = {"exp": math.log2(math.e), "exp2": 1.0}
"""Each exponential, with the logarithm of its base."""
_FAST_DIVISIONS: Final = (DIVIDE_BY_INVARIANT, QUICK_DIVIDE, STRAIGHT_DIVIDE, TIMES_RECIPROCAL)


def may_be_rough(nests: LoopForest, stage: Stage, quotient: Op) -> bool:
    """Return whether a quotient may be off in float32's last bits.

    It may if it is rounded to a narrow type, reaches no discontinuous operation, and goes nowhere but to memory.
    """
    if not (quotient.dtype.is_narrow and stage.dtypes[0].is_narrow) or stage.reducer:
        return False
    jumps = (x for x in walk(stage.body) if isinstance(x, Op) and x.name in JUMPING)
    is_smooth = not any(isinstance(part, Op) and part.name == "divide" for part in walk(jumps))
    return is_smooth and not nests.readers(stage.name)


def fast_division(quotient: Op, loop: Var | None, *, is_rough: bool, is_epilogue: bool) -> Expr:
    """Return the cheapest form of a float32 division. `loop` is the innermost in which a thread repeats it."""
    dividend, divisor = quotient.operands
    if loop in dividend.variables - divisor.variables:  # one reciprocal serves the whole loop
        name = TIMES_RECIPROCAL if is_rough else DIVIDE_BY_INVARIANT
        return _as_exact_product(dividend, divisor) or Op(quotient.dtype, name, quotient.operands)
    if is_rough:
        return Op(quotient.dtype, QUICK_DIVIDE, quotient.operands)
    # A division's slow path is a branch, past which no load moves. An epilogue has too few warps to hide that.
    return Op(quotient.dtype, STRAIGHT_DIVIDE, quotient.operands) if is_epilogue else quotient


def _as_exact_product(dividend: Expr, divisor: Expr) -> Expr | None:
    """Return a quotient by a constant power of two as a product, which has the same bits."""
    if not isinstance(divisor, Const) or not is_fixed(divisor.value) or dividend.dtype is not FLOAT32:
        return None
    fraction, exponent = math.frexp(divisor.value)
    if abs(fraction) != 0.5 or abs(exponent) > _LARGEST_EXACT_EXPONENT:
        return None
    return Op(FLOAT32, ROUNDED, (Op(FLOAT32, "multiply", (dividend, constant(1 / divisor.value, FLOAT32))),))


def divided_exactly(value: Expr) -> Expr:
    """Turn a fast division back into an exact one. A fast one can be off in its last bit, which `rounded` forbids."""
    is_fast = isinstance(value, Op) and value.name in _FAST_DIVISIONS
    return Op(value.dtype, "divide", value.children) if is_fast else value


def as_power_of_two(call: Op) -> Expr:
    """Return a narrow exponential as the hardware's, with a constant scale folded into the change of base.

    The headroom that `rescale` takes from an exponent is applied last, so that it joins that product.
    """
    exponent, scale, headroom = unconverted(call.operands[0]), BINARY_LOGARITHMS[call.name], 0.0
    match exponent:
        case Op(name="subtract", operands=(inner, Const(value=by))) if exponent.dtype is FLOAT32:
            exponent, headroom = inner, by * scale
    match exponent:
        case Op(name="multiply", operands=(inner, Const(value=by)) | (Const(value=by), inner)) if (
            surely(by > 0) or surely(by < 0)
        ) and magnitude(by) <= 1:
            exponent, scale = inner, scale * by
    exponent = convert(exponent, FLOAT32)
    scaled = exponent if scale == 1 else Op(FLOAT32, "multiply", (exponent, constant(scale, FLOAT32)))
    lowered = Op(FLOAT32, "add", (scaled, constant(-headroom, FLOAT32))) if headroom else scaled
    return convert(Op(FLOAT32, QUICK_EXP2, (lowered,)), call.dtype)


def simplified(roots: Sequence[Expr]) -> tuple[Expr, ...]:
    """Drop the operations that constants make idle, such as a product with a term's count of 1."""

    def shorter(node: Expr) -> Expr:
        match node:
            case Op(name="multiply" | "divide", operands=(kept, Const(value=1))):
                return kept
            case Op(name="multiply", operands=(Const(value=1), kept)):
                return kept
            case Op(name="fmax", operands=(Const(value=1) as kept, Const(value=1))):
                return kept
            case Op(name="add", operands=(kept, Const() as zero)) if repr(zero.value) == "-0.0":
                return kept
        return node

    return rewrite(roots, shorter)
