"""Worker processes that leave nothing behind.

loky starts them without importing the user's script again, so a script needs no `__main__` guard.
"""

from __future__ import annotations

import concurrent.futures
import gc
import os
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any, Final, NamedTuple

import loky
from threadpoolctl import threadpool_limits

_ENVIRONMENT: Final = {
    **dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1"),
    "CUPY_ACCELERATORS": "",  # CuPy takes seconds to compile each reduction that uses CUB
    "CUPY_NVRTC_USE_PCH": "1",
    "LOKY_MAX_MEMORY_LEAK_SIZE": "2e10",  # loky replaces a worker that has grown by 300 MB, as loading cuBLAS does
    # NVRTC spends a fifth of its time on memory that malloc has just handed back to the system.
    "GLIBC_TUNABLES": ":".join(
        f"glibc.malloc.{setting}"
        for setting in (
            f"top_pad={1 << 26}", f"trim_threshold={1 << 29}", f"mmap_threshold={1 << 25}", "tcache_count=1000",
            "hugetlb=1",
        )
    ),
}  # fmt: skip


class Role(NamedTuple):
    size: int
    niceness: int = 0
    device: str | None = None
    """The only GPU that they see."""


def _serve(parent: int, niceness: int) -> None:
    """Leave Ctrl-C to the parent, and do not outlive it even if it is killed."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    os.nice(niceness)
    sys.stdout = sys.stderr  # a plug-in may print, and standard output is for the result alone
    gc.set_threshold(50_000)  # plans are many small objects with few cycles
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()


class Processes:
    """An executor with a folder of its own, since a killed process leaves its temporary files behind."""

    def __init__(self, role: Role) -> None:
        self._role, self._folder = role, tempfile.TemporaryDirectory(prefix="loopwright-")
        environment = {**_ENVIRONMENT, "TMPDIR": self._folder.name}
        if role.device is not None:
            environment["CUDA_VISIBLE_DEVICES"] = role.device
        self._executor = loky.ProcessPoolExecutor(
            role.size, initializer=_serve, initargs=(os.getpid(), role.niceness), env=environment
        )

    @staticmethod
    def take(role: Role) -> Processes:
        return (_kept.get() or {}).pop(role, None) or Processes(role)

    def submit(self, function: Callable[..., Any], *arguments: Any) -> concurrent.futures.Future[Any]:
        future: concurrent.futures.Future[Any] = self._executor.submit(function, *arguments)
        return future

    def release(self) -> None:
        kept = _kept.get()
        if kept is None or kept.setdefault(self._role, self) is not self:
            self.kill()

    def kill(self) -> None:
        self._executor.shutdown(kill_workers=True)
        self._folder.cleanup()


def leaving_the_cores_to_workers() -> AbstractContextManager[object]:
    """A model's matrices are small, and BLAS's threads would spin on the cores that the compilers need."""
    limits: AbstractContextManager[object] = threadpool_limits(1, "blas")
    return limits


def withdraw(future: concurrent.futures.Future[Any]) -> None:
    """Cancel a task. When a pool ends, loky fails its cancelled tasks too, which would raise in its own thread."""
    if future.cancel():
        vars(future)["set_exception"] = lambda error: None


_kept: Final[ContextVar[dict[Role, Processes] | None]] = ContextVar("kept", default=None)


@contextmanager
def keeping_workers() -> Iterator[None]:
    """Within this, one search hands its workers on to the next, which saves the seconds that they take to start."""
    kept: dict[Role, Processes] = {}
    token = _kept.set(kept)
    try:
        yield
    finally:
        _kept.reset(token)
        for processes in kept.values():
            processes.kill()
