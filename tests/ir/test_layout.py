"""The one layout type can say what Hopper's matrix instructions demand."""

import itertools

from loopwright.ir.index import ZERO, Var
from loopwright.ir.layout import Digit, Layout, Owner, Swizzle


def test_the_accumulator_of_wgmma():
    """The PTX manual's fragment for m64nNk16: thread t holds row 16(t/32) + t%32/4 + 8(i/2%2) in its register i."""
    width = 256
    layout = Layout(
        (Var("m", 64), Var("n", width)),
        (
            Digit("warp", "m", 4, 16, Owner.WARP),
            Digit("group", "m", 8, 1, Owner.LANE),
            Digit("member", "n", 4, 2, Owner.LANE),
            Digit("tile", "n", width // 8, 8, Owner.REGISTER),
            Digit("half", "m", 2, 8, Owner.REGISTER),
            Digit("pair", "n", 2, 1, Owner.REGISTER),
        ),
    )
    for t, i in itertools.product(range(128), range(width // 2)):
        row, column = 16 * (t // 32) + t % 32 // 4 + 8 * (i // 2 % 2), 8 * (i // 4) + 2 * (t % 4) + i % 2
        digits = layout.decompose({"m": ZERO + row, "n": ZERO + column})
        assert layout.number(digits, Owner.WARP, Owner.LANE) == ZERO + t
        assert layout.number(digits, Owner.REGISTER) == ZERO + i


def test_the_128_byte_swizzle():
    """In rows of 64 bfloat16 values, the 16-byte chunk c of row r lies at chunk c ^ r % 8."""
    row, column = Var("row", 128), Var("column", 64)
    layout = Layout((row, column), Layout.row_major((row, column)).digits, swizzle=Swizzle(bits=3, source=6, target=3))
    offset = layout.offset({"row": row.index, "column": column.index})
    for r, c in itertools.product(range(0, 128, 3), range(64)):
        assert offset.substitute({row: ZERO + r, column: ZERO + c}) == ZERO + (r * 64 + (c // 8 ^ r % 8) * 8 + c % 8)


def test_padding_follows_each_row():
    layout = Layout.row_major((Var("k", 3), Var("m", 5)), padding=4)
    assert (layout.size, layout.offset({"k": ZERO + 2, "m": ZERO + 1})) == (27, ZERO + 19)
