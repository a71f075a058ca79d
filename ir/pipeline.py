"""A pipeline: what is computed, with nothing said of how."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Final

import numpy as np

from loopwright.ir import limits
from loopwright.ir.errors import ArgumentError, unknown
from loopwright.ir.expr_text import describe
from loopwright.ir.reference import Evaluator, Value, widen
from loopwright.ir.stage import Output, Spec, Stage, Table

if TYPE_CHECKING:
    import networkx as nx

ALLOWANCES: Final = ("atomics", "extra_precision", "fast_fp8", "tf32")


def as_allowances(allow: Iterable[str]) -> frozenset[str]:
    if not isinstance(allow, Iterable):
        raise ArgumentError(f"allow must be a set of names from {', '.join(ALLOWANCES)}, not {allow!r}")
    names = frozenset([allow] if isinstance(allow, str) else allow)
    for name in names.difference(ALLOWANCES):
        raise ArgumentError(unknown("allowance", name, ALLOWANCES))
    return names


def check_unmasked(what: str, kind: type) -> None:
    """NumPy hands over a masked array's hidden values as if they counted."""
    if issubclass(kind, getattr(sys.modules.get("numpy.ma"), "MaskedArray", ())):
        raise ArgumentError(
            f"{what} is a masked array, whose mask would be lost; use its `filled` values, or pass the mask as an "
            "array of its own and choose with np.where"
        )


@dataclass(frozen=True, repr=False)
class Pipeline:
    """Stages in an order in which each reads only inputs, tables and earlier stages. Made by `trace`."""

    name: str = field(compare=False)
    inputs: Mapping[str, Spec] = field(hash=False)
    tables: Mapping[str, Table] = field(hash=False)
    stages: tuple[Stage, ...]
    outputs: tuple[Output, ...]
    returns_tuple: bool
    allow: frozenset[str]

    def __post_init__(self) -> None:
        limits.INPUTS.check(self.name, len(self.inputs))
        limits.STAGES.check(self.name, len(self.stages))
        returned = {output.stage for output in self.outputs}
        for stage in self.stages:
            stage.check_size()
            if stage.reducer or stage.name in returned:  # a schedule need store no other
                limits.ELEMENTS.check(f"stage {stage.name!r}", stage.size)

    @cached_property
    def arrays(self) -> dict[str, Spec]:
        """Everything that is read but not computed."""
        return {**self.inputs, **{name: table.spec for name, table in self.tables.items()}}

    @cached_property
    def output_specs(self) -> tuple[Spec, ...]:
        stages = {stage.name: stage for stage in self.stages}
        return tuple(Spec(output.shape, stages[output.stage].dtypes[output.field]) for output in self.outputs)

    @cached_property
    def _largest_needed(self) -> int:
        sizes = [spec.size for spec in (*self.arrays.values(), *self.output_specs)]
        return max(sizes + [stage.size for stage in self.stages if stage.reducer])

    def is_oversized(self, stage: Stage) -> bool:
        """Whether a stage dwarfs everything that has to be in memory, as the M×N×K terms of a product do."""
        return stage.size > 4 * self._largest_needed

    def graph(self) -> nx.DiGraph[str]:
        """The arrays and stages as nodes, with an edge from each to the stages that read it."""
        import networkx as nx

        graph: nx.DiGraph[str] = nx.DiGraph(name=self.name)
        graph.add_nodes_from((name, {"spec": spec}) for name, spec in self.arrays.items())
        for stage in self.stages:
            graph.add_node(stage.name, stage=stage)
            graph.add_edges_from((source, stage.name) for source in stage.sources)
        return graph

    def reference(self, *arrays: Any) -> Any:
        """The values that every kernel is held to: the function with floats in float64 and integers exact.

        It rounds at each `astype`, and wherever NumPy's rounding decides a comparison or the like.
        Takes NumPy or CuPy arrays, and returns the same kind.
        """
        self.check_count(arrays)
        xp: Any = np
        if any(type(array).__module__.startswith("cupy") for array in arrays):
            import cupy

            xp = cupy
        values = []
        for (name, spec), given in zip(self.inputs.items(), arrays, strict=True):
            check_unmasked(f"argument {name!r}", type(given))
            array = xp.asarray(given)
            if array.shape != spec.shape:
                raise ArgumentError(f"argument {name!r} must have shape {spec.shape}, but has {array.shape}")
            if not spec.dtype.is_float and array.dtype.kind not in "biu":
                raise ArgumentError(f"argument {name!r} must be {spec.dtype}, but is {array.dtype}")
            values.append(Value(widen(array, spec.dtype)))
        return self.pack([value.data for value in Evaluator(xp).run(self, values)])

    def check_count(self, arguments: Sequence[object]) -> None:
        if len(arguments) != len(self.inputs):
            expected = ", ".join(f"{name}: {spec}" for name, spec in self.inputs.items())
            raise ArgumentError(
                f"{self.name} takes {len(self.inputs)} argument(s) ({expected}), but was given {len(arguments)}"
            )

    def pack(self, results: Sequence[Any]) -> Any:
        """Return results as the traced function did: in a tuple, or bare."""
        return tuple(results) if self.returns_tuple else results[0]

    def __reduce__(self) -> tuple[Any, ...]:
        from loopwright.ir.formats import decode_pipeline, encode_pipeline

        return decode_pipeline, (encode_pipeline(self),)

    def __repr__(self) -> str:
        inputs = ", ".join(f"{name}: {spec}" for name, spec in self.inputs.items())
        outputs = ", ".join(f"{o.stage}: {spec}" for o, spec in zip(self.outputs, self.output_specs, strict=True))
        return f"pipeline {self.name}({inputs}) -> {outputs}"

    def __str__(self) -> str:
        lines = [repr(self)]
        for stage in self.stages:
            loops = stage.axes + stage.reduce_axes
            lines.append(f"{stage.name}:")
            lines += [f"{'  ' * (n + 1)}for {axis.name} in 0..{axis.extent}:" for n, axis in enumerate(loops)]
            lines.append("  " * (len(loops) + 1) + definition(stage))
        return "\n".join(lines)


def definition(stage: Stage) -> str:
    """One line that says what a stage does at a point."""
    kind = stage.reducer.kind if stage.reducer else ""
    operator = {"": "=", "sum": "+=", "prod": "*="}.get(kind, f"{kind}=")
    if stage.scan_axis:
        operator = f"= running {kind} along {stage.scan_axis} of"
    terms = stage.body[:1] if kind == "prod" else stage.body
    return f"{stage.name}[{', '.join(axis.name for axis in stage.axes)}] {operator} {describe(terms)}"
