"""Having the driver encode a tensor map."""

from __future__ import annotations

import functools
from typing import Any

from cuda.bindings import driver

from loopwright.ir.errors import DeviceError
from loopwright.ir.plan import TensorMap


@functools.lru_cache(maxsize=1024)
def encoded(described: TensorMap, address: int) -> Any:
    """The map of the buffer at `address`. It holds nothing but numbers, so it serves whenever that address recurs."""
    size = described.dtype.bytes
    kind = "TFLOAT32" if described.rounds else f"UINT{8 * size}"
    status, result = driver.cuTensorMapEncodeTiled(
        getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{kind}"),
        len(described.extents),
        address + described.offset * size,
        [driver.cuuint64_t(extent) for extent in described.extents],
        [driver.cuuint64_t(stride * size) for stride in described.strides[1:]],
        [driver.cuuint32_t(extent) for extent in described.box],
        [driver.cuuint32_t(1)] * len(described.box),
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{described.box[0] * size}B"),
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    if status != driver.CUresult.CUDA_SUCCESS:
        raise DeviceError(f"the driver refuses tensor {described}: {status.name}")
    return result
