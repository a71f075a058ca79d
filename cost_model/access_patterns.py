"""What one warp's access costs: the sectors and lines that it touches, and its bank conflicts."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Mapping
from typing import Final, NamedTuple

from loopwright.ir.index import Div, Index, Lookup, Var
from loopwright.ir.plan import HARDWARE, Access
from loopwright.ir.target import WARP_LANES

SECTOR_BYTES: Final = 32
LINE_BYTES: Final = 128
BANKS: Final = 32
BANK_BYTES: Final = 4
_LANE: Final = Var("lane", WARP_LANES, HARDWARE)


class Pattern(NamedTuple):
    useful_bytes: int
    sectors: int
    lines: int
    wavefronts: int
    """The passes that shared memory needs to serve it."""


def lane_loops(thread_loops: Mapping[Var, Index]) -> dict[Var, Index]:
    return {var: value for var, value in thread_loops.items() if _LANE in value.variables}


def pattern(access: Access, lanes: Mapping[Var, Index]) -> Pattern:
    """The pattern of the first warp's first access. `lanes` has the value of each loop that lanes own."""
    varying = {_LANE, *lanes}
    address = Index({atom: c for atom, c in access.address.terms.items() if not varying.isdisjoint(atom.variables)})
    used = frozenset((var, lanes[var]) for var in address.variables if var in lanes)
    return _pattern(address, used, access.buffer.dtype.bytes, access.width)


@functools.lru_cache(maxsize=8192)
def _pattern(address: Index, lanes: frozenset[tuple[Var, Index]], element_bytes: int, width: int) -> Pattern:
    starts = []
    for lane in range(WARP_LANES):
        values = {_LANE: lane}
        values.update({var: _evaluate(value, values) for var, value in lanes})
        starts.append(_evaluate(address, values) * element_bytes)
    size = element_bytes * width
    words = {(start + offset) // BANK_BYTES for start in starts for offset in range(0, size, BANK_BYTES)}
    # Wide accesses are served a half or a quarter of the warp at a time, two of which may share a pass.
    group = WARP_LANES * BANK_BYTES // max(size, BANK_BYTES)
    parts = [set(starts[first : first + group]) for first in range(0, WARP_LANES, group)]
    passes = sum(max(Counter(start // BANK_BYTES % BANKS for start in _one_a_word(part)).values()) for part in parts)
    if len(words) <= BANKS and passes == len(parts):
        passes = max(1, passes // 2)
    return Pattern(
        len(set(starts)) * size,
        len({start // SECTOR_BYTES for start in starts}),
        len({start // LINE_BYTES for start in starts}),
        passes,
    )


def _one_a_word(starts: set[int]) -> set[int]:
    return {start // BANK_BYTES * BANK_BYTES for start in starts}


def _evaluate(index: Index, values: Mapping[Var, int]) -> int:
    """With other variables at 0, and each gather scattered by the variables that it depends on."""
    total = index.constant
    for atom, coefficient in index.terms.items():
        if isinstance(atom, Var):
            value = values.get(atom, 0)
        elif isinstance(atom, Lookup):
            value = sum(values.get(var, 0) * 7919 * var.extent for var in atom.value.variables) % atom.extent
        else:
            operand = _evaluate(atom.operand, values)
            value = operand // atom.divisor if isinstance(atom, Div) else operand % atom.divisor
        total += value * coefficient
    return total
