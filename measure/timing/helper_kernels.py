"""Launching the kernels of `helper_kernels.cu`."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

import cupy
import numpy as np

from loopwright.codegen.cuda.nvrtc import compile_cuda
from loopwright.measure.runtime.device import require_card


@functools.cache
def _kernel(name: str, device: int) -> Any:
    """Compile and load a kernel. `device` is the current device, and keys the cache because modules are per context."""
    source = Path(__file__).with_suffix(".cu").read_text()
    cupy.cuda.runtime.free(0)  # the runtime makes its context on first use, and loading needs one
    module = cupy.cuda.function.Module()
    module.load(compile_cuda(source, require_card(device).target.architecture).cubin)
    return module.get_function(name)


def spin(microseconds: float) -> None:
    """Keep the current stream busy for this long."""
    device = cupy.cuda.runtime.getDevice()
    _kernel("spin", device)((1,), (1,), (np.int64(microseconds * require_card(device).clock_mhz),))


def fill_on_device(pool: np.ndarray[Any, Any], size: int, seed: int) -> Any:
    """Return a CuPy array of `size` random picks from `pool`."""
    out = cupy.empty(size, pool.dtype)
    numbers = [np.uint64(number) for number in (size, pool.size, pool.itemsize, seed)]
    _kernel("fill", out.device.id)((4096,), (256,), (out, numbers[0], cupy.asarray(pool), *numbers[1:]))
    return out
