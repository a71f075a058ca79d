"""The time of a range's kernel at one size: checked and measured on a GPU, or else predicted."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol, cast

from loopwright.cost_model.models.protocol import CostModel, checked_predictions
from loopwright.measure.binaries.binary import Binary
from loopwright.measure.outcome import Outcome, Status
from loopwright.measure.workers.resources import Cores, Gpu
from loopwright.search.ranges.cells import Point
from loopwright.search.ranges.choices import RangedKernel, Subject, compiled_kernel
from loopwright.search.tuning.recording import SLOW_MARGIN_US, SLOW_RATIO
from loopwright.support.errors import ScheduleError


class Judge(Protocol):
    def expect(self, kernels: Iterable[RangedKernel]) -> None:
        """Start to prepare kernels, in the order in which they will be asked for."""

    def outcomes(self, point: Point, kernels: Sequence[RangedKernel]) -> list[Outcome]:
        """Return what each kernel does at a point."""


class MeasuringJudge:
    """Runs the very machine code that a call will. Its times are not stored, since no record's steps would give it."""

    def __init__(self, subject: Subject, gpu: Gpu, cores: Cores) -> None:
        self._subject, self._gpu, self._cores = subject, gpu, cores
        self._binaries: dict[RangedKernel, Binary | str] = {}
        self._coming: Iterator[tuple[RangedKernel, Binary | str]] = iter(())

    def expect(self, kernels: Iterable[RangedKernel]) -> None:
        new = list(dict.fromkeys(kernels))
        lost = cast("Binary | str", "the compiler crashed, or did not end")
        self._coming = zip(new, self._cores.map(compiled_kernel, [x.text for x in new], lost), strict=True)

    def _binary(self, kernel: RangedKernel) -> Binary | str:
        while kernel not in self._binaries:
            self._binaries.update([next(self._coming)])
        return self._binaries[kernel]

    def outcomes(self, point: Point, kernels: Sequence[RangedKernel]) -> list[Outcome]:
        pipeline, values, found = self._subject.at(point), self._subject.values(point), list[Outcome]()
        self._gpu.prepare(pipeline)
        try:
            for kernel in kernels:
                best_us = min((outcome.time_us for outcome in found if outcome.time_us), default=math.inf)
                if isinstance(binary := self._binary(kernel), str):
                    found.append(Outcome(Status.COMPILE_ERROR, message=binary))
                    continue
                found.append(self._gpu.measure(pipeline, binary.at(values), SLOW_RATIO * best_us + SLOW_MARGIN_US))
                if found[-1].status is Status.WRONG:
                    logging.getLogger("loopwright").error(
                        "WRONG RESULT: this is a fault in Loopwright's compiler, not in your function. At %s, the "
                        "kernel with the decisions %s will not be used. %s",
                        values, dict(kernel.decisions), found[-1].message,
                    )  # fmt: skip
        finally:
            self._gpu.release(pipeline)
        return found


class PredictingJudge:
    """Asks the cost model about a kernel's steps as they would be with the sizes fixed."""

    def __init__(self, subject: Subject, model: CostModel) -> None:
        self._subject, self._model = subject, model

    def expect(self, kernels: Iterable[RangedKernel]) -> None:
        """A prediction needs no machine code."""

    def outcomes(self, point: Point, kernels: Sequence[RangedKernel]) -> list[Outcome]:
        pipeline, found = self._subject.at(point), []
        for kernel in kernels:
            try:
                description = self._model.describe(kernel.schedule.on(pipeline))
            except ScheduleError as error:  # as when it has more unrolled terms than this size
                found.append(Outcome(Status.NOT_RUN, message=str(error)))
            else:
                found.append(Outcome(Status.OK, (float(checked_predictions(self._model, [description])[0]),)))
        return found
