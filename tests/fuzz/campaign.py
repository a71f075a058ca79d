"""Many cases, in worker processes that a hung or faulting kernel may take down."""

import math
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from fuzz.cases import RIGHT, SLOW, Verdict, crash, examine, first_case, with_steps
from fuzz.shrinking import shrunk
from loopwright.measure.workers.processes import Processes, Role

HANGS, KILLS = "hangs", "kills its process"
CASE_SECONDS = {"emulator": 600, "gpu": 60, "packer": 60, "compiler": 60, "planner": 60}
_FOR_A_GPU = ["space", "by hand", "mutated", "space", "mutated"] * 2
ORIGINS = {
    "emulator": ["space", "by hand", "mutated"],
    "gpu": _FOR_A_GPU,
    "packer": _FOR_A_GPU,
    "compiler": ["default", "space", "space"],
    "planner": ["default", "space", "space", "space"],
}
"""The schedules of each program. Its reference costs about one run on a GPU, and much less than an emulated one."""


def _guarded(function, *arguments):
    try:
        return function(*arguments)
    except Exception as error:
        return crash(error)


class Worker:
    def __init__(self, machine):
        self._machine, self._process = machine, Processes(Role(1))

    def call(self, function, *arguments):
        """What the function returns, or a verdict on why it did not."""
        try:
            result = self._process.submit(_guarded, function, *arguments).result(CASE_SECONDS[self._machine])
        except TimeoutError:
            result = Verdict(HANGS)
        except RuntimeError as error:
            result = Verdict(KILLS, str(error))
        if isinstance(result, Verdict) and self._is_spoilt_by(result):
            self._process.kill()
            self._process = Processes(Role(1))
        return result

    def _is_spoilt_by(self, verdict):
        """A kernel's fault spoils the CUDA context."""
        return verdict.kind in (HANGS, KILLS, SLOW) or (verdict.is_fault and self._machine == "gpu")

    def examine(self, case):
        return self.call(examine, case, self._machine)

    def shrink(self, case, verdict, seconds):
        small = shrunk(case, lambda smaller: self.examine(smaller).kind == verdict.kind, seconds)
        return small, verdict if small == case else self.examine(small)

    def close(self):
        self._process.kill()


class Campaign:
    """Takes seeds in turn until `kernels` different ones have run, and tells `on_fault` of each fault."""

    def __init__(self, machine, seeds, on_fault, family="general"):
        self.machine, self._seeds, self._on_fault, self._family = machine, iter(seeds), on_fault, family
        self.counts, self.steps, self.seeds = Counter(), Counter(), []
        self._codes, self._lock, self.faults = set(), threading.Lock(), 0
        self._deadline = math.inf

    @property
    def kernels(self):
        return len(self._codes)

    def run(self, kernels, seconds, jobs, most_faults=1):
        self._deadline = time.monotonic() + seconds

        def work():
            worker = Worker(self.machine)
            try:
                while self.kernels < kernels and self.faults < most_faults and time.monotonic() < self._deadline:
                    with self._lock:
                        if (seed := next(self._seeds, None)) is None:
                            return
                        self.seeds.append(seed)
                    self._try_seed(worker, seed)
            finally:
                worker.close()

        with ThreadPoolExecutor(jobs) as threads:
            try:
                for future in [threads.submit(work) for _ in range(jobs)]:
                    future.result()
            finally:
                self._deadline = 0

    def _try_seed(self, worker, seed):
        first = worker.call(first_case, seed, self._family)
        if isinstance(first, Verdict):
            self._report(worker, f"seed {seed}", first)
            return
        if (
            self.machine not in ("compiler", "planner")
            and self._note(worker, first, worker.examine(first)).kind != RIGHT
        ):
            return
        seen = set()
        for number, origin in enumerate(ORIGINS[self.machine]):
            if time.monotonic() > self._deadline:
                return
            case = worker.call(with_steps, first, origin, number, self._family)
            if isinstance(case, Verdict):
                self._report(worker, f"{first}\nwhile drawing schedule {number}, {origin}", case)
            elif case is not None and case.steps not in seen:
                seen.add(case.steps)
                if self._note(worker, case, worker.examine(case)).is_fault:
                    return  # its other schedules would most often show the same fault

    def _note(self, worker, case, verdict):
        with self._lock:
            is_kernel = verdict.has_passed and case.steps is not None
            if not (is_kernel and verdict.detail in self._codes):
                self.counts[f"{case.origin}: {verdict.kind}"] += 1
            if is_kernel and verdict.detail not in self._codes:
                self._codes.add(verdict.detail)
                self.steps.update({step.kind for step in case.steps})
        if verdict.is_fault:
            self._report(worker, case, verdict)
        return verdict

    def _report(self, worker, case, verdict):
        with self._lock:
            self.faults += 1
        self._on_fault(worker, case, verdict)
