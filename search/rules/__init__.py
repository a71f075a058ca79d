"""The rules that derive a space from a pipeline's structure and a target's limits.

`rewriting` and `operands` run first, and inline, merge and add stages. Then each stage goes to the first rule that
takes it: `scan`; `tensor` or `product` where two operands are each reused; `tile` for transposes and stencils; `packed`
for short odd rows; and `stream` for all else. Each lets `fusion` bring later stages into its kernel.
"""

from typing import Final

from loopwright.search.decisions import Rule
from loopwright.search.rules.packed import packed_rule
from loopwright.search.rules.product import product_rule
from loopwright.search.rules.scan import scan_rule
from loopwright.search.rules.stream import stream_rule
from loopwright.search.rules.tensor import tensor_rule
from loopwright.search.rules.tile import producer_tile_rule, transpose_rule

RULES: Final[tuple[Rule, ...]] = (
    scan_rule, tensor_rule, product_rule, producer_tile_rule, transpose_rule, packed_rule, stream_rule,
)  # fmt: skip
