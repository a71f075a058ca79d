"""A pipeline as a Halide algorithm, whose values are the same under every schedule.

Each stage is a Func. A reduction or a scan has a second one for its state, so that a schedule can address the update.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from loopwright.codegen.halide.folds import can_factor, factorable
from loopwright.codegen.halide.names import Names
from loopwright.codegen.halide.scalars import LARGEST_INDEX, Scalars, as_tuple, element, stored_type
from loopwright.ir.algebra.dtypes import BOOL
from loopwright.ir.algebra.expr import Expr, IndexValue, Load, Op, Param, unconverted, walk
from loopwright.ir.algebra.index import Var, flatten, row_major_strides
from loopwright.ir.hardware.target import VECTOR_BYTES
from loopwright.ir.pipeline.pipeline import Pipeline
from loopwright.ir.pipeline.stage import Output, Spec, Stage, Table
from loopwright.support.errors import ExportError


@dataclass
class Funcs:
    """The names that a stage has in Halide."""

    value: str
    axes: dict[Var, str]
    state: str | None = None
    domain: dict[Var, str] = field(default_factory=dict)
    """The RVar of each axis along which terms combine."""
    terms: str | None = None
    """The Func of the terms, if they are too complex to stand in the update itself."""


class Algorithm:
    def __init__(self, pipeline: Pipeline, clamp: str | None = None) -> None:
        """Translate `pipeline`. `clamp` names the Halide function that restates the range of each factorable RVar."""
        _require_arrays(pipeline)
        self._clamp = clamp
        self.names, self.lines = Names(), list[str]()
        self._pipeline, self._stages = pipeline, {stage.name: stage for stage in pipeline.stages}
        self._scalars = Scalars(pipeline, self.names, self.lines, self._read)
        self.arrays = {name: self.names.new(name) for name in pipeline.arrays}
        self.results = [self.names.new("result") for _ in pipeline.outputs]
        self.stages: dict[str, Funcs] = {}
        self.funcs: list[str] = []
        self.domains: list[str] = []
        self.tables: dict[str, tuple[int, list[int]]] = {}
        """For each flat constant buffer: the bits in an element, and each element as an unsigned integer."""
        for name, table in pipeline.tables.items():
            self._table(name, table)
        for stage in pipeline.stages:
            self._stage(stage)
        self.result_specs = [self._result(*pair) for pair in zip(self.results, pipeline.outputs, strict=True)]
        if self._scalars.zero:
            self.tables[self._scalars.zero] = 32, [0]
        self.helpers = list(self._scalars.helpers.values())

    @property
    def layouts(self) -> list[str]:
        """The constraints on each buffer's shape, strides and alignment, which Halide checks at each call.

        Without them, it loads one element at a time.
        """
        inputs = [(self.arrays[name], spec) for name, spec in self._pipeline.inputs.items()]
        outputs = [
            (f"{name}.output_buffer()", spec) for name, spec in zip(self.results, self.result_specs, strict=True)
        ]
        lines = []
        for buffer, spec in inputs + outputs:
            dimensions = list(zip(spec.shape, row_major_strides(spec.shape), strict=True))[::-1]
            lines += [f"{buffer}.dim({d}).set_bounds(0, {n}).set_stride({s})" for d, (n, s) in enumerate(dimensions)]
            lines.append(f"{buffer}.set_host_alignment({VECTOR_BYTES})")
        return lines

    def _func(self, *words: str) -> str:
        self.funcs.append(self.names.new(*words))
        return self.funcs[-1]

    def _variables(self, axes: Sequence[Var]) -> dict[Var, str]:
        named: dict[Var, str] = {}
        for axis in axes:
            named[axis] = self.names.variable(axis.name, named.values())
        return named

    def _define(self, func: str, axes: Mapping[Var, str], fields: Sequence[str]) -> None:
        self.lines.append(f"{element(func, list(axes.values()))} = {as_tuple(fields)}")

    def _read(self, load: Load, at: Sequence[str]) -> str:
        if load.tensor in self.arrays:
            return self._scalars.decoded(load.dtype, element(self.arrays[load.tensor], at))
        return _fields(self.stages[load.tensor].value, at, len(self._stages[load.tensor].dtypes))[load.field]

    def _table(self, name: str, table: Table) -> None:
        spec, flat = table.spec, self.names.new(name, "bits")
        self.tables[flat] = 8 * spec.dtype.bytes, table.array().reshape(-1).view(f"u{spec.dtype.bytes}").tolist()
        self.funcs.append(self.arrays[name])
        axes = self._variables([Var(f"d{number}", extent) for number, extent in enumerate(spec.shape)])
        position = flatten([axis.index for axis in axes], spec.shape).format(lambda axis: axes[axis])  # type: ignore[index]
        bits = f"{flat}[hl.i32({position})]"
        value = f"{bits} != 0" if spec.dtype is BOOL else f"hl.reinterpret({stored_type(spec.dtype)}, {bits})"
        self._define(self.arrays[name], axes, [value])

    def _stage(self, stage: Stage) -> None:
        funcs = self.stages[stage.name] = Funcs(self._func(stage.name), self._variables(stage.axes))
        if stage.reducer is None:
            self._define(funcs.value, funcs.axes, self._scalars.write(stage.body, funcs.axes))
            return
        funcs.state, domain = self._func(stage.name, "state"), self.names.new("r", stage.name)
        folded = stage.folded_axes or (Var("once", 1),)
        funcs.domain = {axis: f"{domain}[{len(folded) - 1 - number}]" for number, axis in enumerate(folded)}
        ranges = ", ".join(f"hl.Range(0, {axis.extent})" for axis in reversed(folded))
        self.domains.append(domain)
        self.lines.append(f'{domain} = hl.RDom([{ranges}], "{domain}")')
        update = self._factorable_update if can_factor(stage) else self._ordered_update
        state = update(stage, funcs, funcs.state, self._terms(stage, funcs))
        self._define(funcs.value, funcs.axes, self._scalars.write(stage.reducer.finish, {}, state))

    def _terms(self, stage: Stage, funcs: Funcs) -> list[str]:
        """Return the terms for a stage's update. All but plain ones go into a Func of their own.

        Halide must find the RDom in an update, and a form that it can prove associative.
        """
        axes = {**funcs.axes, **funcs.domain}
        for axis, variable in funcs.domain.items() if self._clamp and can_factor(stage) else ():
            axes[axis] = self._scalars.named(f"hl.{self._clamp}({variable}, 0, {axis.extent - 1})", axis.name)
        if all(map(_is_plain, stage.body)) and not stage.body[0].variables.isdisjoint(funcs.domain):
            return self._scalars.write(stage.body, axes)
        funcs.terms, pure = self._func(stage.name, "term"), self._variables(list(axes))
        self._define(funcs.terms, pure, self._scalars.write(stage.body, pure))
        return _fields(funcs.terms, list(axes.values()), len(stage.body))

    def _factorable_update(self, stage: Stage, funcs: Funcs, name: str, terms: Sequence[str]) -> Sequence[str]:
        fold = factorable(stage, terms, self._scalars)
        state = _fields(name, list(funcs.axes.values()), len(fold.fields))
        self._define(name, funcs.axes, [each.identity for each in fold.fields])
        self._define(
            name, funcs.axes, [f.combine.format(old, f.term) for f, old in zip(fold.fields, state, strict=True)]
        )
        return fold.state(state)

    def _ordered_update(self, stage: Stage, funcs: Funcs, name: str, terms: Sequence[str]) -> Sequence[str]:
        """Define an update that applies the reducer as it is written, in order. Return the state's fields.

        A scan's first element is combined with the identity, which its own place still holds.
        """
        assert stage.reducer is not None
        count, here, before = len(terms), dict(funcs.axes), dict(funcs.axes)
        if along := stage.scan_axis:
            here[along], before[along] = funcs.domain[along], f"hl.max({funcs.domain[along]} - 1, 0)"
        self._define(name, funcs.axes, self._scalars.write(stage.first_state, {}))
        operands = [*_fields(name, list(before.values()), count), *terms]
        combined = self._scalars.write(stage.reducer.combine, {}, operands)
        if not stage.scan_axis and not any(each.position >= count for each in _parameters(stage.reducer.combine)):
            raise ExportError(f"the reducer of stage {stage.name!r} ignores its terms, so Halide would find no loop")
        self._define(name, here, combined)
        return _fields(name, list(funcs.axes.values()), count)

    def _result(self, name: str, output: Output) -> Spec:
        stage, funcs = self._stages[output.stage], self.stages[output.stage]
        dtype = stage.dtypes[output.field]
        value = _fields(funcs.value, list(funcs.axes.values()), len(stage.dtypes))[output.field]
        self._define(name, funcs.axes, [self._scalars.encoded(dtype, value)])
        return Spec(stage.shape, dtype)


def _parameters(roots: Sequence[Expr]) -> list[Param]:
    return [node for node in walk(roots) if isinstance(node, Param)]


def _fields(func: str, at: Sequence[str], count: int) -> list[str]:
    whole = element(func, at)
    return [whole] if count == 1 else [f"{whole}[{number}]" for number in range(count)]


def _is_plain(term: Expr) -> bool:
    """Return whether a term is a load, a position, or a product of two loads."""
    term = unconverted(term)
    if isinstance(term, Op) and term.name == "multiply":
        return all(isinstance(unconverted(operand), Load) for operand in term.operands)
    return isinstance(term, Load | IndexValue)


def _require_arrays(pipeline: Pipeline) -> None:
    for spec in (*pipeline.arrays.values(), *pipeline.output_specs):
        stored_type(spec.dtype)
        if not 0 < spec.bytes <= LARGEST_INDEX:
            raise ExportError(f"a Halide buffer holds from one element to 2 GB, and not {spec}; use the cuda format")
    for stage in pipeline.stages:
        if not stage.points:
            raise ExportError(f"stage {stage.name!r} has an empty axis; use the cuda format")
