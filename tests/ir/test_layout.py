"""The one layout type can say what Hopper's matrix instructions demand."""

import itertools

from loopwright.ir.algebra.index import ZERO, Var
from loopwright.ir.loops.layout import Digit, Layout, Owner


def test_a_layout_expresses_the_accumulator_fragment_of_wgmma():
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


def test_the_128_byte_swizzle_xors_each_chunk_with_its_row():
    """In rows of 64 bfloat16 values, the 16-byte chunk c of row r lies at chunk c ^ r % 8."""
    layout = Layout.swizzled((Var("row", 13), Var("column", 100)), 128, 2)
    for r, c in itertools.product(range(13), range(100)):
        byte = layout.swizzle.apply(2 * layout.offset({"row": ZERO + r, "column": ZERO + c}).constant)
        assert byte == c // 64 * 16 * 128 + r * 128 + (c // 8 % 8 ^ r % 8) * 16 + c % 8 * 2


def test_padding_follows_each_row():
    layout = Layout.row_major((Var("k", 3), Var("m", 5)), padding=4)
    assert (layout.size, layout.offset({"k": ZERO + 2, "m": ZERO + 1})) == (27, ZERO + 19)
