"""Asking the driver how many thread blocks a cluster can have on a small GPU or a MIG slice."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any, Final

from cuda.bindings import driver

from loopwright.codegen.cuda.nvrtc import compile_cuda
from loopwright.ir.hardware.target import Target
from loopwright.measure.runtime.context import checked

_EMPTY_KERNEL: Final = 'extern "C" __global__ void empty() {}'


def largest_cluster(device: Any, target: Target) -> int:
    """Return the most blocks in a cluster, when each block takes a whole SM, so that the answer holds for any kernel.

    The driver answers only for a loaded kernel. The context that this needs is released afterwards.
    """
    cubin = compile_cuda(_EMPTY_KERNEL, target.architecture).cubin
    action = "asking for the largest cluster"
    with ExitStack() as cleanup:
        context = checked(action, driver.cuDevicePrimaryCtxRetain(device))
        cleanup.callback(driver.cuDevicePrimaryCtxRelease, device)
        checked(action, driver.cuCtxPushCurrent(context))
        cleanup.callback(driver.cuCtxPopCurrent)
        module = checked(action, driver.cuModuleLoadData(cubin))
        cleanup.callback(driver.cuModuleUnload, module)
        function = checked(action, driver.cuModuleGetFunction(module, b"empty"))
        shared = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        checked(action, driver.cuFuncSetAttribute(function, shared, target.block_shared_bytes))
        config = driver.CUlaunchConfig()
        config.gridDimX, config.blockDimX = target.cluster_blocks, target.block_threads
        config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
        config.sharedMemBytes = target.block_shared_bytes
        return int(checked(action, driver.cuOccupancyMaxPotentialClusterSize(function, config)))
