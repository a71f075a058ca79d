"""The tasks that run on a Dask worker.

They run kernels and compilers in child processes, so that a crash does not end the Dask worker.
"""

from __future__ import annotations

import functools
import multiprocessing
import threading
from collections.abc import Callable
from typing import Any, Final

from loopwright.codegen.cuda.nvrtc import compiler_version
from loopwright.measure.runtime.device import Card
from loopwright.measure.workers.bench_worker import BenchFactory, BenchWorker
from loopwright.measure.workers.compilers import CompilerPool, Item, Value
from loopwright.support.errors import ClusterError
from loopwright.support.version import VERSION

_starting: Final = threading.Lock()
_pool, _bench = functools.cache(CompilerPool), functools.cache(BenchWorker)


def versions() -> str:
    return f"Loopwright {VERSION} with {compiler_version()}"


def on_worker(expected: str, function: Callable[..., Value], *arguments: Any) -> Value:
    if versions() != expected:
        raise ClusterError(f"a worker has {versions()}, and this machine {expected}; install the same on all")
    multiprocessing.current_process().daemon = False  # or it may not start processes; ours end when it does
    return function(*arguments)


def compute(function: Callable[[Item], Value], item: Item, lost: Value) -> Value:
    from distributed import get_worker

    with _starting:
        pool = _pool(get_worker().state.nthreads)
    return next(pool.map(function, [item], lost))


def ask_bench(card: Card, factory: BenchFactory, method: str, *arguments: Any) -> Any:
    with _starting:
        bench = _bench(card, factory)
    return getattr(bench, method)(*arguments)
