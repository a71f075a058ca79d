"""Where a comparison's runs take place: in a replayed space, on all cores, or on a GPU, one after another."""

from __future__ import annotations

import functools
import json
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import as_completed
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import loky

from loopwright.codegen.cuda.nvrtc import compiler_version
from loopwright.comparing.methods import Method
from loopwright.cost_model.models.protocol import reads_decisions
from loopwright.cost_model.training.examples import described
from loopwright.datasets.records.record import Choice
from loopwright.datasets.records.store import Store
from loopwright.ir.pipeline.pipeline import Pipeline
from loopwright.ir.pipeline.serialization import fingerprint
from loopwright.ir.schedule.schedule import Schedule
from loopwright.measure.binaries.binary import CRASHED, compile_schedule
from loopwright.measure.workers.processes import withdraw
from loopwright.measure.workers.resources import Resources
from loopwright.search.replay.runs import Run, run_once
from loopwright.search.replay.spaces import Replay
from loopwright.search.replay.table import MeasuredSpace, ReplayRunner
from loopwright.search.replay.workers import ReplayWorkers, replayed
from loopwright.search.scoring import Scorer
from loopwright.search.space import Space
from loopwright.search.tree.decision_tree import Key, Tree
from loopwright.search.tuning.recording import Recorder
from loopwright.search.tuning.runners import DeviceRunner
from loopwright.support.errors import ArgumentError
from loopwright.support.file_cache import digest


class Task(NamedTuple):
    method: Method
    seed: int
    budget: int


class Environment(ABC):
    name: str
    card: str | None
    identity: str
    """A key that changes whenever anything that affects the times does."""
    has_schedules: bool = True
    optimum_us: float | None = None

    def has_rules(self, method: Method) -> bool:
        return True

    @abstractmethod
    def check(self, method: Method) -> None:
        """Refuse a method before any run starts."""

    @abstractmethod
    def pins(self, method: Method) -> Mapping[str, Choice]: ...

    @abstractmethod
    def tree(self, method: Method) -> Tree: ...

    @abstractmethod
    def run(self, tasks: Sequence[Task]) -> Iterator[tuple[Task, Run]]:
        """Run the tasks, and yield each with its run in the order in which they finish."""

    def best_schedule(self, method: Method, answers: Mapping[str, Choice]) -> Schedule | None:
        return self.tree(method).at(tuple(answers.items())).schedule if self.has_schedules else None

    @contextmanager
    def _naming(self, task: Task) -> Iterator[None]:
        """Add the task's method, seed and space to any exception that is raised meanwhile."""
        try:
            yield
        except Exception as error:
            error.add_note(f"in {task.method.label}, seed {task.seed}, on {self.name}")
            raise


class LiveEnvironment(Environment):
    """Runs on a GPU.

    Each run compiles and measures afresh, since reusing another's work would shorten its wall time.
    """

    def __init__(self, name: str, pipeline: Pipeline, resources: Resources, pin: Mapping[str, Choice]) -> None:
        self.name, self.card = name, resources.card.name
        self._pipeline, self._resources, self._pin = pipeline, resources, pin
        setting = [
            resources.card.name,
            resources.card.driver,
            compiler_version(),
            json.dumps(dict(pin), sort_keys=True),
        ]
        self.identity = digest(fingerprint(pipeline), *setting)

    def check(self, method: Method) -> None:
        self.tree(method)

    def pins(self, method: Method) -> Mapping[str, Choice]:
        return self._pin

    def tree(self, method: Method) -> Tree:
        return Space(self._pipeline, self._resources.card.target, pin=self._pin, rules=method.rules.value)

    def run(self, tasks: Sequence[Task]) -> Iterator[tuple[Task, Run]]:
        gpu, cores = self._resources.gpus[0], self._resources.cores
        with ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            stack.callback(gpu.release, self._pipeline)
            # Start the compilers now, so that the first method does not pay for that.
            list(cores.map(compile_schedule, [self.tree(tasks[0].method).default.schedule] * cores.processes, CRASHED))
            for number, task in enumerate(tasks):
                with closing(Store(folder / f"{number}.sqlite")) as store:
                    runner = DeviceRunner(Recorder(self._pipeline, gpu, store), cores, reuse=False)
                    gpu.race(self._pipeline, [])  # the reference is ready before the clock starts
                    scorer = Scorer(self.tree(task.method), task.method.model.value, cores)
                    with self._naming(task):
                        run = run_once(scorer, task.method.strategy.value, runner, task.budget, task.seed)
                    yield task, run


class ReplayEnvironment(Environment):
    def __init__(self, replay: Replay, workers: ReplayWorkers) -> None:
        self._replay, self._workers, self._table = replay, workers, functools.cache(replay.table)
        self.name, self.card, self.identity = replay.name, replay.card, replay.digest
        self.optimum_us, self.has_schedules = replay.optimum_us, replay.record is not None

    def has_rules(self, method: Method) -> bool:
        return isinstance(method.rules.value, str) and method.rules.value in self._replay.rows

    def check(self, method: Method) -> None:
        model, rules, record = method.model.value, method.rules, self._replay.record
        if not self.has_rules(method):
            raise ArgumentError(
                f"{self.name} was not measured under the rules {rules.name!r}, which {method.label} would search; "
                f"give rules that it has ({', '.join(self._replay.rows)}), or compare on a GPU"
            )
        if record is None and not reads_decisions(model):
            raise ArgumentError(
                f"{self.name} has no schedules for the model {method.model.name!r} to read; "
                "use the model 'decisions', or one with a `describe_decisions`"
            )
        if record and record.digest in model.seen:
            raise ArgumentError(f"the model {method.model.name!r} was trained on {self.name}, so it cannot replay it")

    def pins(self, method: Method) -> Mapping[str, Choice]:
        return self._replay.pins[method.rules.value]

    def tree(self, method: Method) -> MeasuredSpace:
        return self._table(method.rules.value)

    def run(self, tasks: Sequence[Task]) -> Iterator[tuple[Task, Run]]:
        ship, shipped = self._workers.ship, dict[str, tuple[Path, ...]]()
        table_of = functools.cache(lambda rules: ship((self._table(rules), ReplayRunner(self._replay.by_key(rules)))))
        described_by = functools.cache(lambda rules, describe: ship(self._descriptions(rules, describe)))
        for method in {task.method.label: task.method for task in tasks}.values():
            model, rules = method.model.value, method.rules.value
            descriptions = described_by(rules, None if reads_decisions(model) else model.describe)
            shipped[method.label] = table_of(rules), descriptions, ship((method.strategy.value, model))
        futures = {self._workers.submit(replayed, *shipped[t.method.label], t.budget, t.seed): t for t in tasks}
        try:
            for future in as_completed(futures):
                with self._naming(futures[future]):
                    run = future.result()
                yield futures[future], run
        except loky.BrokenProcessPool:
            raise ArgumentError(f"a strategy or a model crashed its process, on {self.name}") from None
        finally:
            for future in futures:
                withdraw(future)

    def _descriptions(self, rules: str, describe: Callable[[Schedule], Any] | None) -> dict[Key, Any] | None:
        if describe is None:
            return None
        keys = {row.record: key for key, row in self._replay.by_key(rules).items() if row.record}
        (pairs,) = described([list(keys)], describe, self._workers.cores)
        if len(pairs) < len(keys):
            raise ArgumentError(f"the compiler now refuses some schedules of {self.name}; use the model 'decisions'")
        return {keys[record]: description for record, description in pairs}
