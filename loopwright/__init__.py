"""Loopwright: from a NumPy function to a tuned, checked CUDA kernel.

    pipeline = lw.trace(lambda x: x.sum(axis=1), lw.spec((8192, 8192), "float32"))
    kernel = lw.tune(pipeline).kernel

The names below are the public interface, with the members that `docs/reference.md` lists; every other module is
internal. Each is imported on first use, so that the command line starts quickly.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from loopwright.support.errors import Error
from loopwright.support.version import VERSION as __version__

if TYPE_CHECKING:
    from loopwright import dataset, printing
    from loopwright.api.collecting import collect
    from loopwright.api.exporting import export
    from loopwright.api.kernel import Kernel, build
    from loopwright.api.timing import time_calls
    from loopwright.api.training import evaluate, train
    from loopwright.api.tuning import Result, tune
    from loopwright.comparing import compare
    from loopwright.cost_model.models.feature_model import FeatureModel
    from loopwright.cost_model.models.protocol import CostModel
    from loopwright.datasets.workloads import catalogue as workloads
    from loopwright.ir.pipeline.pipeline import Pipeline
    from loopwright.ir.pipeline.stage import spec
    from loopwright.ir.schedule.schedule import Schedule
    from loopwright.ir.tracing import Reducer, arange, compute, erf, reduce, trace
    from loopwright.jitted import jit
    from loopwright.measure.runtime.device import present_card
    from loopwright.reports.page import report
    from loopwright.search.space import Space
    from loopwright.search.strategies.optuna_search import optuna_search

__all__ = [
    "CostModel", "Error", "FeatureModel", "Kernel", "Pipeline", "Reducer", "Result", "Schedule", "Space", "__version__",
    "arange", "build", "collect", "compare", "compute", "dataset", "erf", "evaluate", "export", "jit",
    "optuna_search", "present_card", "printing", "reduce", "report", "spec", "time_calls", "trace", "train", "tune",
    "workloads",
]  # fmt: skip

_SUBMODULES = {"dataset": "dataset", "printing": "printing", "workloads": "datasets.workloads.catalogue"}
_MODULES = {
    "jitted": ["jit"],
    "api.collecting": ["collect"],
    "comparing": ["compare"],
    "cost_model.models.feature_model": ["FeatureModel"],
    "cost_model.models.protocol": ["CostModel"],
    "api.exporting": ["export"],
    "ir.pipeline.pipeline": ["Pipeline"],
    "ir.schedule.schedule": ["Schedule"],
    "ir.pipeline.stage": ["spec"],
    "ir.tracing": ["Reducer", "arange", "compute", "erf", "reduce", "trace"],
    "api.kernel": ["Kernel", "build"],
    "measure.runtime.device": ["present_card"],
    "reports.page": ["report"],
    "search.space": ["Space"],
    "search.strategies.optuna_search": ["optuna_search"],
    "api.timing": ["time_calls"],
    "api.training": ["evaluate", "train"],
    "api.tuning": ["Result", "tune"],
}


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"loopwright.{_SUBMODULES[name]}")
    for module, names in _MODULES.items():
        if name in names:
            return getattr(importlib.import_module(f"loopwright.{module}"), name)
    raise AttributeError(f"module 'loopwright' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
