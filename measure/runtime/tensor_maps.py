"""Tensor maps in the driver's own encoding."""

from __future__ import annotations

import ctypes
from typing import Any, Final

from cuda.bindings import driver

from loopwright.ir.plan.nodes import TensorMap
from loopwright.measure.runtime.context import checked
from loopwright.measure.runtime.tensor_map_fault import FAULTY_BIT, LAST_FAULTY_DRIVER, is_small
from loopwright.support.integers import round_up

TENSOR_MAP_BYTES: Final = 128
"""The size of a tensor map, and also its alignment."""


class EncodedMap:
    """A tensor map at a fixed host address. It is encoded once, and later calls replace only its tensor's address."""

    def __init__(self, described: TensorMap, buffer: int) -> None:
        self.buffer, self.address, self._described = buffer, 0, described
        self._offset = described.offset_bytes
        self._room = ctypes.create_string_buffer(2 * TENSOR_MAP_BYTES)
        self.place = round_up(ctypes.addressof(self._room), TENSOR_MAP_BYTES)
        self._map = driver.CUtensorMap(_ptr=self.place)
        self._faulty_byte = None
        if is_small(described) and _driver_version() <= LAST_FAULTY_DRIVER:
            self._faulty_byte = ctypes.c_uint8.from_address(self.place + FAULTY_BIT // 8)

    def point_at(self, address: int) -> None:
        if self.address:
            checked("moving a tensor map", driver.cuTensorMapReplaceAddress(self._map, address + self._offset))
        else:
            first = _encoded(self._described, address + self._offset)
            ctypes.memmove(self.place, first.getPtr(), TENSOR_MAP_BYTES)
        if self._faulty_byte is not None:
            self._faulty_byte.value &= ~(1 << FAULTY_BIT % 8)
        self.address = address


def _driver_version() -> int:
    return int(checked("asking for the driver's version", driver.cuDriverGetVersion()))


def _encoded(described: TensorMap, start: int) -> Any:
    walk, box = described.walk, described.box
    steps = [driver.cuuint32_t(step) for step in ((1, *walk.steps, 1) if walk else [1] * len(box))]
    tiling = [list(walk.lower), list(walk.upper), *box[:2]] if walk else [[driver.cuuint32_t(side) for side in box]]
    answer = (driver.cuTensorMapEncodeIm2col if walk else driver.cuTensorMapEncodeTiled)(
        getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{described.element_type}"),
        len(described.extents),
        start,
        [driver.cuuint64_t(extent) for extent in described.extents],
        [driver.cuuint64_t(stride) for stride in described.stride_bytes],
        *tiling,
        steps,
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{described.swizzle_bytes}B"),
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    return checked(f"encoding tensor {described}", answer)
