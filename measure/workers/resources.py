"""The resources of a search: the cores that compile and the GPUs that time, on this machine or on a cluster."""

from __future__ import annotations

import logging
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from typing import Final, Protocol, runtime_checkable

from loopwright.ir.hardware.target import Target
from loopwright.ir.pipeline.pipeline import Pipeline
from loopwright.measure.binaries.binary import Executable
from loopwright.measure.outcome import Outcome
from loopwright.measure.runtime.device import Card, answers_to
from loopwright.measure.workers.bench_worker import BenchFactory, BenchWorker, gpu_bench
from loopwright.measure.workers.compilers import CompilerPool, Item, Value
from loopwright.support.errors import DeviceError

COMPILER_NICENESS: Final = 10
"""Compilers run at a lower priority, so that the process that feeds a GPU never waits for a core."""


class Cores(Protocol):
    @property
    def processes(self) -> int: ...

    def map(self, function: Callable[[Item], Value], items: Iterable[Item], lost: Value) -> Generator[Value]:
        """Start all items at once, and yield the results in order. An item that crashes or hangs yields `lost`."""


class Gpu(Protocol):
    card: Card

    def prepare(self, pipeline: Pipeline) -> None:
        """Start computing a pipeline's inputs and reference, so that its first kernel need not wait for them."""

    def measure(self, pipeline: Pipeline, binary: Executable, slow_us: float) -> Outcome:
        """Check a kernel and time it.

        A kernel that is slower than `slow_us` gets only a rough time, from one launch.
        """

    def race(self, pipeline: Pipeline, binaries: Sequence[Executable]) -> list[Outcome]:
        """Check the kernels again and time them at length, interleaved so that they can be compared."""

    def release(self, pipeline: Pipeline) -> None:
        """Free the GPU memory that is held for a pipeline."""


@runtime_checkable
class CompilingGpu(Protocol):
    """A GPU whose driver does the last step of compiling, as with shaders."""

    def compile_ahead(self, pipeline: Pipeline, binaries: Sequence[Executable]) -> None:
        """Compile, in parallel, the kernels that are about to be measured."""


@dataclass(frozen=True)
class Resources:
    cores: Cores
    gpus: Sequence[Gpu]
    """The GPUs, which are all of one model."""
    look_for_gpus: Callable[[], None] = lambda: None
    """Adds to `gpus` any that have joined the cluster."""
    stop_waiting: Callable[[], None] = lambda: None
    """Make any thread that waits for a compiler, or for a missing worker, give up."""

    @property
    def card(self) -> Card:
        return self.gpus[0].card


def of_one_model(cards: Sequence[Card], target: str | Target | None) -> list[Card]:
    """Return the GPUs of the first model that matches `target`. Times from different models are never pooled."""
    first = next((card for card in cards if answers_to(card, target)), None)
    if first is None:
        present = ", ".join(dict.fromkeys(f"{card.target.name} ({card.name})" for card in cards))
        raise DeviceError(f"no GPU is the target {getattr(target, 'name', target)!r}; there is only {present}")
    others = {card.name for card in cards if not card.is_like(first)}
    if others and target is None:
        logging.getLogger("loopwright").warning(
            "warning: measuring on %s alone; name a target to use %s instead", first.name, " or ".join(sorted(others))
        )
    return [card for card in cards if card.is_like(first)]


@contextmanager
def local_resources(cards: Sequence[Card], factory: BenchFactory = gpu_bench) -> Iterator[Resources]:
    with ExitStack() as stack:
        gpus = [stack.enter_context(closing(BenchWorker(card, factory))) for card in cards]
        cores = stack.enter_context(closing(CompilerPool(niceness=COMPILER_NICENESS)))
        yield Resources(cores, gpus, stop_waiting=cores.stop)
