"""What the backend says: its progress, and for each graph what it took, what it left and why."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from loopwright.aten.graphs.regions import is_anchor
from loopwright.aten.graphs.tasks import Task, Tasks
from loopwright.aten.programs import users_line
from loopwright.backend.settings import Settings
from loopwright.ir.pipeline.pipeline import Pipeline


class Verdict(NamedTuple):
    is_taken: bool
    reason: str
    options: dict[str, Any] = {}  # noqa: RUF012
    """Those of `jit`, with which it was tuned."""
    ours_us: float | None = None
    inductor_us: float | None = None


class Part(NamedTuple):
    """Some equal regions of a graph, or the uses of one operator that cannot be in a region."""

    name: str
    count: int  # type: ignore[assignment]
    is_taken: bool
    reason: str
    ours_us: float | None = None
    """The time of one, if it was raced."""
    inductor_us: float | None = None
    pipeline: Pipeline | None = None
    line: str = ""


class Explanation(NamedTuple):
    graph: str
    """Which kind it is: "inference", "forward" or "backward"."""
    parts: list[Part]

    def __str__(self) -> str:
        regions = [part for part in self.parts if part.pipeline]
        taken, total = sum(part.count for part in regions if part.is_taken), sum(part.count for part in regions)
        lines = [f"loopwright took {taken} of the {self.graph} graph's {total} regions"]
        for part in self.parts:
            lines.append(f"  {'took' if part.is_taken else 'left'} {part.count} × {_described(part)}")
            lines += [f"       at {part.line}"] if part.line else []
        return "\n".join(lines)


def _described(part: Part) -> str:
    result = f" -> {max(part.pipeline.returned_specs, key=lambda x: len(x.shape))}" if part.pipeline else ""
    times = f" ({part.ours_us:.1f} µs against {part.inductor_us:.1f}, measured)" if part.ours_us else ""
    return f"{part.name}{result}: {part.reason}{times}"


def _part(task: Task, verdict: Verdict) -> Part:
    nodes = sorted(task.uses[0].region.nodes, key=lambda node: not is_anchor(node))
    return Part(
        task.pipeline.name, len(task.uses), verdict.is_taken, verdict.reason, verdict.ours_us, verdict.inductor_us,
        task.pipeline, next(filter(None, map(users_line, nodes)), ""),
    )  # fmt: skip


def explain(graph: str, tasks: Tasks, verdicts: Mapping[Task, Verdict], settings: Settings) -> None:
    if not settings.explain:
        return
    parts = [_part(task, verdict) for task, verdict in verdicts.items()]
    parts.sort(key=lambda part: (not part.is_taken, -(part.inductor_us or 0) * part.count))
    parts += [Part(name, count, False, cause) for (name, cause), count in tasks.left.most_common()]
    if callable(settings.explain):
        settings.explain(Explanation(graph, parts))
    else:
        print(Explanation(graph, parts), file=sys.stderr)


@contextmanager
def showing_progress(graph: str, total: int, settings: Settings) -> Iterator[Callable[[Task, Verdict], None]]:
    """Yield a function to call with each verdict. It writes whole lines, which also suit a training job's log."""
    began, count = time.monotonic(), 0

    def say(text: str) -> None:
        if settings.progress:
            print(f"loopwright: {text}", file=sys.stderr, flush=True)

    def done(task: Task, verdict: Verdict) -> None:
        nonlocal count
        count += 1
        seconds, verb = time.monotonic() - began, "took" if verdict.is_taken else "left"
        say(f"{count}/{total} after {seconds:.0f} s: {verb} {_described(_part(task, verdict))}")

    say(f"tuning {total} distinct regions of the {graph} graph")
    yield done
