"""The pool of this machine's processes that plan and compile."""

from __future__ import annotations

import functools
import signal
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future
from typing import Final, ParamSpec, TypeVar

import loky

from loopwright.measure.workers.processes import Processes, Role, withdraw

MAX_COMPILERS: Final = 64
TASK_SECONDS: Final = 300
"""A task that takes longer than this counts as hung, and its process is ended."""

Item = TypeVar("Item")
Value = TypeVar("Value")
Arguments = ParamSpec("Arguments")


def eager(function: Callable[Arguments, Generator[Value]]) -> Callable[Arguments, Generator[Value]]:
    """Run a generator to its first `yield` when it is called, and drop that value. Closing it then always cleans up."""

    @functools.wraps(function)
    def started(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Generator[Value]:
        generator = function(*arguments, **keywords)
        next(generator)
        return generator

    return started


def _within_time(function: Callable[[Item], Value], item: Item) -> Value:
    signal.alarm(TASK_SECONDS)  # its default action ends the process, even inside the compiler
    try:
        return function(item)
    finally:
        signal.alarm(0)


class CompilerPool:
    """A pool of compiler processes, which several threads may use at once."""

    def __init__(self, processes: int | None = None, niceness: int = 0) -> None:
        self.processes = processes or min(MAX_COMPILERS, int(loky.cpu_count()))
        self._role, self._lock = Role(self.processes, niceness), threading.Lock()
        self._pool = Processes.take(self._role)

    @eager
    def map(self, function: Callable[[Item], Value], items: Iterable[Item], lost: Value) -> Generator[Value]:
        """Start all items at once, and yield the results in order. An item that crashes or hangs yields `lost`."""
        pending = deque((item, self._submit(function, item)) for item in items)
        try:
            yield lost  # `eager` drops this value
            while pending:
                item, future = pending.popleft()
                try:
                    yield future.result()
                except loky.BrokenProcessPool:
                    pending = deque(
                        (other, self._submit(function, other) if later.done() and later.exception() else later)
                        for other, later in pending
                    )
                    yield self._alone(function, item, lost)
        finally:
            for _, future in pending:
                withdraw(future)

    def _submit(self, function: Callable[[Item], Value], item: Item) -> Future[Value]:
        with self._lock:
            while True:
                try:
                    return self._pool.submit(_within_time, function, item)
                except loky.BrokenProcessPool:
                    self._pool.kill()
                    self._pool = Processes(self._role)

    @staticmethod
    def _alone(function: Callable[[Item], Value], item: Item, lost: Value) -> Value:
        """Run an item again in a process of its own, since any task in flight may have broken the pool."""
        process = Processes(Role(1))
        try:
            result: Value = process.submit(_within_time, function, item).result()
            return result
        except loky.BrokenProcessPool:
            return lost
        finally:
            process.kill()

    def stop(self) -> None:
        """Stop the pool permanently. Threads that are waiting for results get an error."""
        with self._lock:
            self._pool.kill()

    def close(self) -> None:
        self._pool.release()
