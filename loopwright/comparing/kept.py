"""The finished runs in a comparison's folder, from which it resumes."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from pathlib import Path

from loopwright.comparing.environments import Environment, Task
from loopwright.search.replay.runs import Run
from loopwright.support.file_cache import digest
from loopwright.support.user_files import writing_into
from loopwright.support.version import VERSION


class KeptRuns:
    def __init__(self, folder: Path | None) -> None:
        self._folder, self._read = folder, functools.cache(Run.load)
        # In a checkout, a strategy, a model or the compiler changes with no new release.
        package, parts = Path(__file__).parents[1], ("search", "cost_model", "ir", "codegen", "measure")
        sources = sorted(path for part in parts for path in (package / part).rglob("*.py"))
        self._code = digest(VERSION, *(path.read_bytes() for path in sources))

    def load(self, environment: Environment, task: Task) -> Run | None:
        path = self._file_of(environment, task)
        return self._read(path) if path else None

    def resumed(self, environment: Environment, tasks: Sequence[Task]) -> Iterator[tuple[Task, Run]]:
        """Yield each task with its run: first those that are saved, and then the others, each saved as it finishes."""
        missing = []
        for task in tasks:
            if run := self.load(environment, task):
                yield task, run
            else:
                missing.append(task)
        for task, run in environment.run(missing) if missing else ():
            if path := self._file_of(environment, task):
                with writing_into(path.parent):
                    run.save(path)
            yield task, run

    def _file_of(self, environment: Environment, task: Task) -> Path | None:
        if self._folder is None or (method := task.method.identity) is None:
            return None
        name = digest(self._code, environment.identity, method, str(task.budget), str(task.seed))
        return self._folder / "runs" / f"{name}.json"
