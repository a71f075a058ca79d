"""How products without tensor cores are best tiled, where CUDA and compute shaders differ."""

from __future__ import annotations

from typing import Final, NamedTuple


class ProductTraits(NamedTuple):
    step: int
    """How many terms a block takes at a time by default."""
    copy_words: int
    """The most 32-bit words of the next step's tiles that one thread may hold."""
    order: str
    """The default order in which a thread walks its results: by "rows", or as a "snake" that turns at each row."""
    may_transpose_by_loads: bool
    """Whether to offer reading a transposed tile by single elements, so that it can be written by vectors."""
    is_short_of_shared_memory: bool
    """Whether shared memory, which shuffles may need too, limits a tile before registers do."""


CUDA_PRODUCTS: Final = ProductTraits(
    step=16, copy_words=64, order="rows", may_transpose_by_loads=False, is_short_of_shared_memory=False
)
SHADER_PRODUCTS: Final = ProductTraits(
    step=8, copy_words=20, order="snake", may_transpose_by_loads=True, is_short_of_shared_memory=True
)
"""On an H100 through Vulkan, products whose threads held more than 20 words were the slower ones."""
