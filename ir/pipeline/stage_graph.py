"""The data of a pipeline, which is all that the reference and the JSON form need of it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Final

from loopwright.ir.pipeline.stage import Output, Spec, Stage, Table
from loopwright.support import limits
from loopwright.support.errors import ArgumentError, unknown

ALLOWANCES: Final = ("atomics", "extra_precision", "fast_fp8", "tf32")
OVERSIZED_FACTOR: Final = 4
"""A stage that is this many times larger than any array that must exist is never stored."""


def as_allowances(allow: Iterable[str]) -> frozenset[str]:
    if not isinstance(allow, Iterable):
        raise ArgumentError(f"allow must be a set of names from {', '.join(ALLOWANCES)}, not {allow!r}")
    names = frozenset([allow] if isinstance(allow, str) else allow)
    for name in names.difference(ALLOWANCES):
        raise ArgumentError(unknown("allowance", name, ALLOWANCES))
    return names


@dataclass(frozen=True, repr=False)
class StageGraph:
    """Stages in an order in which each reads only inputs, tables and earlier stages."""

    name: str = field(compare=False)
    inputs: Mapping[str, Spec] = field(hash=False)
    tables: Mapping[str, Table] = field(hash=False)
    stages: tuple[Stage, ...]
    outputs: tuple[Output, ...]
    returns_tuple: bool
    allow: frozenset[str]
    intermediates: frozenset[str] = frozenset()
    """In a kernel that was cut out of a longer pipeline, the inputs that earlier kernels wrote.

    One that is float32 may be loaded as a narrow float: it holds such values, unrounded.
    """
    cached: frozenset[str] = frozenset()
    """In such a kernel, the inputs that earlier kernels leave in L2. It is timed with them there."""

    def __post_init__(self) -> None:
        limits.INPUTS.check(self.name, len(self.inputs))
        limits.STAGES.check(self.name, len(self.stages))
        returned = {output.stage for output in self.outputs}
        for stage in self.stages:
            stage.check_size()
            if stage.reducer or stage.name in returned:  # any other stage can be inlined, and so need not fit in memory
                limits.ELEMENTS.check(f"stage {stage.name!r}", stage.size)

    @cached_property
    def arguments(self) -> dict[str, Spec]:
        """The inputs that come from the caller, and not from earlier kernels."""
        return {name: spec for name, spec in self.inputs.items() if name not in self.intermediates}

    @property
    def has_unrounded_arrays(self) -> bool:
        """Whether an input or an output holds narrow floats as float32, as only a kernel that was cut out can."""
        loads = (load for stage in self.stages for load in stage.loads if load.tensor in self.intermediates)
        return any(x.unrounded for x in self.outputs) or any(x.dtype is not self.inputs[x.tensor].dtype for x in loads)

    @cached_property
    def arrays(self) -> dict[str, Spec]:
        """Everything that is read but not computed."""
        return {**self.inputs, **{name: table.spec for name, table in self.tables.items()}}

    @cached_property
    def output_specs(self) -> tuple[Spec, ...]:
        stages = {stage.name: stage for stage in self.stages}
        dtypes = ((output, stages[output.stage].dtypes[output.field]) for output in self.outputs)
        return tuple(Spec(output.shape, dtype.held if output.unrounded else dtype) for output, dtype in dtypes)

    @cached_property
    def _largest_needed(self) -> int:
        sizes = [spec.size for spec in (*self.arrays.values(), *self.output_specs)]
        return max(sizes + [stage.size for stage in self.stages if stage.reducer])

    def is_oversized(self, stage: Stage) -> bool:
        """Whether a stage dwarfs everything that has to be in memory, as the M×N×K terms of a product do."""
        return stage.size > OVERSIZED_FACTOR * self._largest_needed
