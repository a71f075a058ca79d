"""Racing our kernels for a region against Inductor's, in worker processes.

Inductor cannot compile one graph in the middle of another, and a rival that fails must not spoil the user's context.
"""

from __future__ import annotations

import functools
import itertools
import statistics
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, Final, NamedTuple

import loky
import numpy as np
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.fx.node import map_aggregate

from loopwright.aten.graphs.tasks import Task
from loopwright.aten.programs import DEVICE, Blank, Call, Program
from loopwright.aten.sizes import torch_type
from loopwright.backend import operator
from loopwright.ir.algebra.sizes import at
from loopwright.ir.pipeline.pipeline import Pipeline
from loopwright.measure.check import inputs as recipes
from loopwright.measure.check.drawing import InputDrawer
from loopwright.measure.runtime.bad_indices import REPORTS
from loopwright.measure.runtime.device import Card, require_card
from loopwright.measure.runtime.layouts import strides_in
from loopwright.measure.timing.turns import rotations
from loopwright.measure.workers.card_lock import CardLock
from loopwright.measure.workers.processes import Processes, Role
from loopwright.support.errors import DeviceError

WORKERS: Final = 3
ROUNDS, BATCH_US = 5, 2000.0
MOST_COPIES: Final = 4
"""A region mostly reads what the one before it wrote, so small inputs need not be kept out of L2."""
MOST_COMPARED: Final = 1 << 22
SECONDS: Final = 300
"""A compilation or a race that takes longer counts as hung."""
_FOR_ONE_REGION: Final = {"triton.cudagraphs": False, "compile_threads": 1, "shape_padding": False}


class Race(NamedTuple):
    ours_us: float
    theirs_us: float
    host_us: float
    """The host's time for one of our calls."""
    ours_bytes: int
    theirs_bytes: int
    error: float
    """The largest relative distance between an output of ours and of theirs."""


class Subject(NamedTuple):
    program: Program
    orders: Sequence[Sequence[int]]
    hints: Mapping[str, int]
    pipeline: Pipeline
    """With its sizes fixed."""
    patches: Mapping[str, Any]

    @staticmethod
    def of(task: Task, patches: Mapping[str, Any]) -> Subject:
        return Subject(task.program, task.orders, task.hints, task.example, patches)


class Rival(NamedTuple):
    """Inductor's code for a region, which one worker is compiling."""

    worker: int
    subject: Subject
    compiling: Future[None]


class Racers:
    """Workers that see only one card. Any thread may use them."""

    def __init__(self, card: Card) -> None:
        self._role = Role(1, device=card.visible_as)
        self._workers, self._turns = [Processes(self._role) for _ in range(WORKERS)], itertools.count()

    def compile(self, task: Task, patches: Mapping[str, Any]) -> Rival:
        """Start to compile a task's rival, which goes on while the task is tuned."""
        subject = Subject.of(task, patches)
        number = next(self._turns) % WORKERS
        return Rival(number, subject, self._submit(number, _compile, subject))

    def race(self, rival: Rival, recipe: str) -> Race:
        worker = self._workers[rival.worker]
        try:
            race: Race = self._submit(rival.worker, _race, rival.subject, recipe).result(SECONDS)
        except Exception as error:  # a fault leaves the worker's context unusable
            if worker is self._workers[rival.worker]:
                self._workers[rival.worker] = Processes(self._role)
                worker.kill()
            raise DeviceError(f"the race failed: {type(error).__name__}: {error}") from None
        return race

    def _submit(self, number: int, *task: Any) -> Future[Any]:
        try:
            return self._workers[number].submit(*task)
        except (loky.BrokenProcessPool, RuntimeError):
            self._workers[number] = Processes(self._role)
            return self._workers[number].submit(*task)

    def close(self) -> None:
        for worker in self._workers:
            worker.kill()


def _graph_of(subject: Subject, device: Any) -> torch.fx.GraphModule:
    """Return a region as a graph of its own, whose outputs lie as ours do."""
    graph, aten = torch.fx.Graph(), torch.ops.aten

    def given(value: Any) -> Any:
        if isinstance(value, Blank):
            options = {"dtype": value.dtype, "device": torch.device("cpu") if value.is_on_cpu else device}
            return graph.call_function(aten.zeros.default, ([*map(given, value.shape)],), options)
        return device if isinstance(value, str) and value == DEVICE else at(value, subject.hints)

    def apply(call: Call, arguments: Any, options: Any) -> Any:
        target = functools.reduce(getattr, call.operator.split("."), torch.ops)
        return torch.fx.Proxy(graph.call_function(target, *map_aggregate((arguments, options), unwrapped)))

    def unwrapped(value: Any) -> Any:
        return value.node if isinstance(value, torch.fx.Proxy) else given(value)

    outputs = subject.program.run([torch.fx.Proxy(graph.placeholder(name)) for name in subject.program.inputs], apply)
    graph.output(tuple(x.permute(order).contiguous().node for x, order in zip(outputs, subject.orders, strict=True)))
    return torch.fx.GraphModule(torch.nn.Module(), graph)


_rivals: Final[deque[tuple[str, Callable[..., Any]]]] = deque(maxlen=16)
"""What this worker has compiled, by the text of its subject."""


def compiled_rival(subject: Subject, device: Any) -> Callable[..., Any]:
    """Compile a region with Inductor. That needs no memory on the device, and launches nothing."""
    # These are PyTorch's older switches. Once a newer one is set, the parts of PyTorch that read these raise.
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = "tf32" in subject.pipeline.allow
    specs = [*subject.pipeline.inputs.values()]
    with FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True):
        fakes = [
            torch.empty_strided(x.shape, strides_in(x), dtype=torch_type(x.dtype), device=device)
            for x in specs[: len(subject.program.inputs)]
        ]
    with torch.no_grad():
        compiled: Callable[..., Any] = torch._inductor.compile(
            _graph_of(subject, device), fakes, {**subject.patches, **_FOR_ONE_REGION}
        )
    return compiled


def _compile(subject: Subject) -> None:
    if repr(subject) not in dict(_rivals):
        _rivals.append((repr(subject), compiled_rival(subject, torch.device("cuda", 0))))


def _race(subject: Subject, recipe: str) -> Race:
    from loopwright.measure.timing.timer import time_in_turns

    _compile(subject)
    card, compiled, count = require_card(), dict(_rivals)[repr(subject)], len(subject.program.inputs)
    rivals: list[Callable[[Any], Any]] = [functools.partial(operator.REGION, recipe), lambda x: compiled(*x[:count])]
    try:
        with CardLock(card).acquire(), torch.no_grad():
            copies = rotations(sum(spec.bytes for spec in subject.pipeline.inputs.values()), card.target.l2_bytes)
            inputs = _inputs(subject.pipeline, rivals[0], min(copies, MOST_COPIES))
            error = max(map(_distance, *(rival(inputs[0]) for rival in rivals)))
            turns = itertools.cycle(inputs)
            calls = [functools.partial(lambda rival: rival(next(turns)), rival) for rival in rivals]
            ours_us, theirs_us = map(statistics.median, time_in_turns(calls, ROUNDS, BATCH_US))
            return Race(ours_us, theirs_us, _host_us(calls[0]), _peak_bytes(calls[0]), _peak_bytes(calls[1]), error)
    finally:
        inputs = turns = None  # type: ignore[assignment]
        _free_memory()


def _inputs(pipeline: Pipeline, ours: Callable[[Any], Any], count: int) -> list[list[Any]]:
    """Return some sets of inputs. Our kernels try the indices first, since a bad one would end Inductor's context."""
    import cupy

    from loopwright.measure.timing.helper_kernels import fill_on_device

    stored = pipeline.as_stored
    drawer = InputDrawer(cupy, stored, fill_on_device, np.random.default_rng(0))
    recipe, specs = (*recipes.with_scaled_weights(stored), recipes.NORMAL)[0], pipeline.inputs.values()

    def tensor(raw: Any, spec: Any) -> Any:
        if not spec.size:
            return torch.empty(spec.shape, dtype=torch_type(spec.dtype), device="cuda")
        flat = torch.from_dlpack(raw.view(np.uint8)).view(torch_type(spec.dtype))
        return flat.as_strided(spec.shape, strides_in(spec))

    for indices in recipes.index_choices(stored):
        sets = [list(map(tensor, drawer.draw(recipe, indices), specs)) for _ in range(count)]
        for tensors in sets:
            ours(tensors)
            torch.cuda.synchronize()
            if REPORTS.word.value:
                REPORTS.error()
                break
        else:
            return sets
    raise DeviceError("no valid indices were found for it")


def _distance(ours: Any, theirs: Any) -> float:
    """Return how far apart two outputs are, where both are finite. Of integers, it is the share that differ."""
    step = (ours.numel() // MOST_COMPARED) | 1
    ours, theirs = ours.reshape(-1)[::step], theirs.reshape(-1)[::step]
    if not ours.is_floating_point():
        return float((ours != theirs).float().mean())
    ours, theirs = ours.double(), theirs.double()
    are_finite = ours.isfinite() & theirs.isfinite()
    gap, size = (x.where(are_finite, 0).norm() for x in (ours - theirs, theirs))
    return max(float((gap / size).nan_to_num(0, 1)), float((ours.isfinite() != theirs.isfinite()).float().mean()))


def _host_us(call: Callable[[], object]) -> float:
    times = []
    for _ in range(ROUNDS):
        began = time.perf_counter()
        call()
        times.append((time.perf_counter() - began) * 1e6)
    torch.cuda.synchronize()
    return min(times)


def _peak_bytes(call: Callable[[], object]) -> int:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    torch.cuda.synchronize()
    return int(torch.cuda.max_memory_allocated() - before)


def _free_memory() -> None:
    import cupy

    cupy.get_default_memory_pool().free_all_blocks()
    torch.cuda.empty_cache()
