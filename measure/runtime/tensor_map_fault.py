"""A fault of NVIDIA's drivers up to CUDA 13.1, in the tensor maps that they encode.

They can set a bit that must be 0 for a small tensor, and Blackwell's TMA then makes illegal accesses now and again.
NVIDIA's workaround, which CUTLASS and Triton apply too, is to clear the bit. Hopper ignores it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Final

LAST_FAULTY_DRIVER: Final = 13010
"""The last driver with the fault, as `cuDriverGetVersion` numbers it."""
FAULTY_BIT: Final = 85
SMALL_TENSOR_BYTES: Final = 128 * 1024


def is_small(extents: Sequence[int], stride_bytes: Sequence[int], element_bytes: int) -> bool:
    """Return whether the bit must be 0, which depends on the bytes from the tensor's first element to its last."""
    return span_bytes(extents, stride_bytes, element_bytes) < SMALL_TENSOR_BYTES


def span_bytes(extents: Sequence[int], stride_bytes: Sequence[int], element_bytes: int) -> int:
    span = extents[0] * element_bytes
    for extent, stride in zip(extents[1:], stride_bytes, strict=True):
        span += (extent - 1) * stride
    return span
