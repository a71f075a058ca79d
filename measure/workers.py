"""Worker processes: a pool that lowers and compiles, and one process that owns the GPU and may be lost.

loky starts them without importing the user's script again, so a script needs no `__main__` guard.
"""

from __future__ import annotations

import concurrent.futures
import os
import signal
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Final

import loky

from loopwright.ir.errors import CompileError, DeviceError, Error
from loopwright.ir.pipeline import Pipeline
from loopwright.ir.schedule import Schedule
from loopwright.measure.binary import Binary, compile_schedule
from loopwright.measure.outcome import Bench, Outcome, Status

MAX_COMPILERS: Final = 32
COMPILE_SECONDS: Final = 120.0
KERNEL_SECONDS: Final = 20.0
"""How long the checks and timings of one candidate may take before it counts as hung."""
_ENVIRONMENT: Final = {
    **dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1"),
    "CUPY_ACCELERATORS": "",  # CuPy takes seconds to compile each reduction that uses CUB
    "CUPY_NVRTC_USE_PCH": "1",
}

BenchFactory = Callable[[Pipeline], Bench]


def _serve(parent: int) -> None:
    """Leave Ctrl-C to the parent, and do not outlive it even if it is killed."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()


class _Processes:
    """An executor with a folder of its own, since a killed process leaves its temporary files behind."""

    def __init__(self, role: str, count: int) -> None:
        self._key, self._folder = (role, count), tempfile.TemporaryDirectory(prefix="loopwright-")
        environment = {**_ENVIRONMENT, "TMPDIR": self._folder.name}
        self._executor = loky.ProcessPoolExecutor(count, initializer=_serve, initargs=(os.getpid(),), env=environment)

    @staticmethod
    def take(role: str, count: int) -> _Processes:
        return (_kept.get() or {}).pop((role, count), None) or _Processes(role, count)

    def submit(self, function: Callable[..., Any], *arguments: Any) -> concurrent.futures.Future[Any]:
        future: concurrent.futures.Future[Any] = self._executor.submit(function, *arguments)
        return future

    def release(self) -> None:
        kept = _kept.get()
        if kept is None or kept.setdefault(self._key, self) is not self:
            self.kill()

    def kill(self) -> None:
        self._executor.shutdown(kill_workers=True)
        self._folder.cleanup()


_kept: Final[ContextVar[dict[tuple[str, int], _Processes] | None]] = ContextVar("kept", default=None)


@contextmanager
def keeping_workers() -> Iterator[None]:
    """Within this, one search hands its workers on to the next, which saves the seconds that they take to start."""
    kept: dict[tuple[str, int], _Processes] = {}
    token = _kept.set(kept)
    try:
        yield
    finally:
        _kept.reset(token)
        for processes in kept.values():
            processes.kill()


class CompilerPool:
    def __init__(self, processes: int | None = None) -> None:
        self.processes = processes or max(1, min(MAX_COMPILERS, loky.cpu_count() - 1))
        self._pool = _Processes.take("compile", self.processes)

    def submit(self, function: Callable[..., Any], *arguments: Any) -> concurrent.futures.Future[Any]:
        return self._pool.submit(function, *arguments)

    def compile(self, schedules: Sequence[Schedule]) -> Iterator[Binary | Outcome]:
        """Yield each schedule's machine code, or its failure, in order. Later ones compile meanwhile."""
        futures = [self.submit(compile_schedule, schedule) for schedule in schedules]
        for number, future in enumerate(futures):
            try:
                yield future.result(COMPILE_SECONDS)
            except CompileError as error:
                yield Outcome(Status.COMPILE_ERROR, message=str(error))
            except (loky.BrokenProcessPool, TimeoutError):
                self._pool.kill()
                self._pool = _Processes("compile", self.processes)
                if len(schedules) == 1:
                    yield Outcome(Status.COMPILE_ERROR, message="the compiler crashed, or did not end")
                else:  # any of those in flight may be the cause, so take them one at a time
                    for schedule in schedules[number:]:
                        yield from self.compile([schedule])
                return

    def close(self) -> None:
        self._pool.release()


_bench: Bench | None = None
"""Exists only in the bench's worker."""


def _open_bench(factory: BenchFactory, pipeline: Pipeline) -> None:
    global _bench
    _bench = None  # an earlier one gives up its memory first
    _bench = factory(pipeline)


def _ask_bench(method: str, *arguments: Any) -> Any:
    try:
        return getattr(_bench, method)(*arguments)
    except Exception as error:  # CuPy's errors do not all survive pickling
        raise DeviceError(str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}") from None


def gpu_bench(pipeline: Pipeline) -> Bench:
    from loopwright.measure.gpu_bench import GpuBench

    return GpuBench(pipeline)


class BenchWorker:
    """A `Bench` in a process of its own. A fault leaves a CUDA context unusable, so the process is then replaced."""

    def __init__(self, pipeline: Pipeline, factory: BenchFactory = gpu_bench, seconds: float = KERNEL_SECONDS) -> None:
        self._pipeline, self._factory, self._seconds = pipeline, factory, seconds
        self._start()

    def _start(self) -> None:
        self._process = _Processes.take("bench", 1)
        self._opening = self._process.submit(_open_bench, self._factory, self._pipeline)

    def wait_until_ready(self) -> None:
        try:
            self._opening.result()
        except loky.BrokenProcessPool:
            raise DeviceError("the measuring process died while it computed the reference") from None

    def measure(self, binary: Binary, slow_us: float) -> Outcome:
        outcome: Outcome = self._ask(self._seconds, "measure", binary, slow_us)
        return outcome

    def race(self, binaries: Sequence[Binary]) -> list[Outcome]:
        outcomes: list[Outcome] | Outcome = self._ask(3 * self._seconds * len(binaries), "race", binaries)
        if isinstance(outcomes, list):
            return outcomes
        return [outcomes] if len(binaries) == 1 else [self.race([binary])[0] for binary in binaries]

    def _ask(self, seconds: float, method: str, *arguments: Any) -> Any:
        self.wait_until_ready()
        try:
            return self._process.submit(_ask_bench, method, *arguments).result(seconds)
        except TimeoutError:
            failure = Outcome(Status.TIMEOUT, message=f"it did not end within {seconds:g} s")
        except DeviceError as error:
            failure = Outcome(Status.LAUNCH_ERROR, message=str(error))
        except loky.BrokenProcessPool:
            failure = Outcome(Status.LAUNCH_ERROR, message="it crashed the measuring process")
        self._process.kill()
        self._start()
        return failure

    def close(self) -> None:
        self._process.release()
