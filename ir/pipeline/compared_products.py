"""Finding the products whose elements are compared with their own reductions, as in `s == s.max()`.

Two kernels that each compute a product may add its terms in different orders. If one of them gave the maximum and the
other the elements, no element might equal the maximum. So such a product must be computed once for both.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Mapping, Set
from typing import Final

from loopwright.ir.algebra.expr import Const, Expr, Load, Op, is_sensitive, walk
from loopwright.ir.algebra.unknowns import magnitude
from loopwright.ir.pipeline.products import product_axes
from loopwright.ir.pipeline.stage import Stage

_NON_FINITE_TESTS: Final = ("isnan", "isinf")


@functools.lru_cache(maxsize=16)
def compared_products(stages: tuple[Stage, ...]) -> Mapping[str, Set[str]]:
    """Return each such product, or other reduction, with those that fold it.

    Each of `stages` must come after those that it reads.
    """
    shown: dict[str, frozenset[str]] = {}
    """For each stage, the products and other reductions whose results reach it through maps alone."""
    folded: dict[str, frozenset[str]] = {}
    """For each reduction that is no product, those whose results it combines, itself or through others like it."""
    found = defaultdict[str, set[str]](set)
    for stage in stages:
        behind: dict[Expr, frozenset[str]] = {}
        for node in walk(stage.body):
            own = shown.get(node.tensor, ()) if isinstance(node, Load) else ()
            behind[node] = frozenset(own).union(*(behind[child] for child in node.children))
            for reduction in behind[node] if _last_bits_matter(node) else ():
                for product in folded.get(reduction, frozenset()) & behind[node]:
                    found[product].add(reduction)
        read = frozenset[str]().union(*(behind[value] for value in stage.body))
        shown[stage.name] = frozenset([stage.name]) if stage.reducer else read
        if stage.reducer and not product_axes(stage):
            folded[stage.name] = read.union(*(folded.get(name, ()) for name in read))
    return dict(found)


def _last_bits_matter(node: Expr) -> bool:
    if not (isinstance(node, Op) and is_sensitive(node)) or node.name in _NON_FINITE_TESTS:
        return False
    return not any(isinstance(operand, Const) and math.isinf(magnitude(operand.value)) for operand in node.operands)
