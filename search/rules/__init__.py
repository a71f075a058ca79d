"""The rules that derive a space from a pipeline's structure and a target's limits.

`inlining` runs first. Then each remaining stage goes to the first rule that takes it: `product` where two operands
are each reused, and `stream` for all else. Both let `fusion` bring consumers into the stage's kernel.
"""

from typing import Final

from loopwright.search.decisions import Rule
from loopwright.search.rules.product import product_rule
from loopwright.search.rules.stream import stream_rule

RULES: Final[tuple[Rule, ...]] = (product_rule, stream_rule)
