"""Loopwright: from a NumPy function to a tuned, checked CUDA kernel.

    pipeline = lw.trace(lambda x: x.sum(axis=1), lw.spec((8192, 8192), "float32"))
    kernel = lw.tune(pipeline).kernel

The names below are the public interface. Each is imported on first use, so that the command line starts quickly.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from loopwright.ir.errors import Error
from loopwright.ir.version import VERSION as __version__

if TYPE_CHECKING:
    from loopwright.datasets import workloads
    from loopwright.ir.pipeline import Pipeline
    from loopwright.ir.schedule import Schedule
    from loopwright.ir.stage import spec
    from loopwright.ir.tracing import Reducer, arange, compute, erf, reduce, trace
    from loopwright.kernel import Kernel, build
    from loopwright.search.space import Space
    from loopwright.tuning import Result, tune

__all__ = [
    "Error", "Kernel", "Pipeline", "Reducer", "Result", "Schedule", "Space", "__version__", "arange", "build",
    "compute", "erf", "reduce", "spec", "trace", "tune", "workloads",
]  # fmt: skip

_MODULES = {
    "ir.pipeline": ["Pipeline"],
    "ir.schedule": ["Schedule"],
    "ir.stage": ["spec"],
    "ir.tracing": ["Reducer", "arange", "compute", "erf", "reduce", "trace"],
    "kernel": ["Kernel", "build"],
    "search.space": ["Space"],
    "tuning": ["Result", "tune"],
}


def __getattr__(name: str) -> Any:
    if name == "workloads":
        return importlib.import_module("loopwright.datasets.workloads")
    for module, names in _MODULES.items():
        if name in names:
            return getattr(importlib.import_module(f"loopwright.{module}"), name)
    raise AttributeError(f"module 'loopwright' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
