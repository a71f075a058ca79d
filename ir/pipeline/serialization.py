"""Pipelines as JSON, and their digests. `docs/formats.md` describes the result."""

from __future__ import annotations

import base64
import functools
import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias, TypeVar

import msgspec

from loopwright.ir.algebra.dtypes import as_dtype
from loopwright.ir.algebra.expr import Const, Expr, IndexValue, Load, Op, Param, constant, walk
from loopwright.ir.algebra.formula_text import parsed
from loopwright.ir.algebra.index import Atom, Div, Index, Lookup, Var
from loopwright.ir.algebra.ops import OPERATIONS
from loopwright.ir.algebra.reals import ARGUMENT, Real
from loopwright.ir.algebra.reducers import ARG_KINDS, Monoid, arg_extreme
from loopwright.ir.algebra.sizes import Size
from loopwright.ir.algebra.unknowns import is_fixed
from loopwright.ir.pipeline.stage import Output, Sink, Spec, Stage, Table, as_shape, spec
from loopwright.ir.pipeline.stage_graph import StageGraph, as_allowances
from loopwright.support.errors import Error, FormatError, LimitError
from loopwright.support.schemas import Mismatch, converted

Graph = TypeVar("Graph", bound=StageGraph)


_Number: TypeAlias = int | str
"""A whole number, or a formula of the sizes."""


class StoredSize(msgspec.Struct):
    name: str
    least: int
    most: int
    multiple: int = 1

    def decoded(self) -> Size:
        return Size(self.name, self.least, self.most, multiple=self.multiple)


def encode_size(size: Size) -> dict[str, Any]:
    data = {"name": size.name, "least": size.least, "most": size.most}
    return {**data, "multiple": size.multiple} if size.multiple > 1 else data


class _StoredFloat(msgspec.Struct):
    name: str
    least: float
    most: float


class _StoredArray(msgspec.Struct):
    name: str
    shape: list[_Number]
    dtype: str


class _StoredInput(_StoredArray):
    strides: list[_Number] | None = None


class _StoredTable(_StoredArray):
    data: bytes


class _StoredOutput(msgspec.Struct):
    stage: str
    field: int
    shape: list[_Number]
    unrounded: bool = False


class _StoredReducer(msgspec.Struct):
    kind: str
    commutative: bool


class _StoredStage(msgspec.Struct):
    """`body`, `identity`, `combine` and `finish` are positions in `nodes`. Only a reducer has the last three."""

    name: str
    axes: list[tuple[str, _Number]]
    reduce_axes: list[tuple[str, _Number]]
    scan_axis: str | None
    reducer: _StoredReducer | None
    nodes: list[list[Any]]
    body: list[int]
    identity: tuple[int, ...] = ()
    combine: tuple[int, ...] = ()
    finish: tuple[int, ...] = ()
    into: str | None = None
    """The input that the stage changes in place."""


class _StoredPipeline(msgspec.Struct):
    name: str
    inputs: list[_StoredInput]
    tables: list[_StoredTable]
    stages: list[_StoredStage]
    outputs: list[_StoredOutput]
    returns_tuple: bool
    allow: list[str]
    intermediates: tuple[str, ...] = ()
    cached: tuple[str, ...] = ()
    sizes: tuple[StoredSize, ...] = ()
    floats: tuple[_StoredFloat, ...] = ()


def compact_json(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"))


def parsed_part(part: str, text: str, kind: type) -> Any:
    """Parse one of the pieces of JSON that a record holds."""
    try:
        if isinstance(value := json.loads(text), kind):
            return value
    except (ValueError, TypeError, RecursionError):
        pass
    raise FormatError(f"a record is damaged: its {part} is not the JSON that was written, but {str(text)[:40]!r}")


def fingerprint(pipeline: StageGraph) -> str:
    """Return a pipeline's digest. It covers what the pipeline computes, and not the name of the traced function."""
    return str(encode_pipeline(pipeline)["digest"])


def _digest(data: Mapping[str, Any]) -> str:
    content = {key: value for key, value in data.items() if key not in ("name", "digest")}
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:32]


def encode_pipeline(pipeline: StageGraph) -> dict[str, Any]:
    def array(name: str, spec: Spec) -> dict[str, Any]:
        data = {"name": name, "shape": _encoded(spec.shape), "dtype": spec.dtype.name}
        return {**data, "strides": _encoded(spec.strides)} if spec.strides else data

    def output(each: Output) -> dict[str, Any]:
        data = {"stage": each.stage, "field": each.field, "shape": _encoded(each.shape)}
        return {**data, "unrounded": True} if each.unrounded else data

    data = {
        "name": pipeline.name,
        "inputs": [array(name, spec) for name, spec in pipeline.inputs.items()],
        "tables": [
            {**array(name, table.spec), "data": base64.b64encode(table.data).decode()}
            for name, table in pipeline.tables.items()
        ],
        "stages": [_encode_stage(stage) for stage in pipeline.stages],
        "outputs": list(map(output, pipeline.outputs)),
        "returns_tuple": pipeline.returns_tuple,
        "allow": sorted(pipeline.allow),
        **{key: sorted(names) for key in ("intermediates", "cached") if (names := getattr(pipeline, key))},
    }
    if pipeline.sizes:
        data["sizes"] = list(map(encode_size, pipeline.sizes.values()))
    if pipeline.floats:
        data["floats"] = [{"name": x.name, "least": x.bounds[0], "most": x.bounds[1]} for x in pipeline.floats.values()]
    return {**data, "digest": _digest(data)}


def _number(value: int) -> _Number:
    return value if is_fixed(value) else str(value)


def _encoded(numbers: Sequence[int]) -> list[_Number]:
    return list(map(_number, numbers))


def decode_graph(kind: type[Graph], data: Mapping[str, Any], given: Mapping[str, Any] | None = None) -> Graph:
    """Return a stored pipeline as an instance of `kind`, after checking its digest and the types of its fields.

    `given` has other values for some of its sizes and floats.
    """
    try:
        if data.get("digest") != _digest(data):
            raise FormatError("the pipeline is damaged or was edited: it does not match its digest; trace it again")
        stored = converted(data, _StoredPipeline)
        values: dict[str, Any] = {size.name: size.decoded() for size in stored.sizes}
        values |= {x.name: Real(ARGUMENT, x.name, x.least, x.most) for x in stored.floats} | dict(given or {})
        values |= {name: value.extent for name, value in values.items() if isinstance(value, Size)}

        @functools.cache
        def number(entry: _Number) -> Any:
            return parsed(entry, values) if isinstance(entry, str) else int(entry)

        def array(each: _StoredArray, strides: Sequence[_Number] | None = None) -> Spec:
            return spec([*map(number, each.shape)], each.dtype, [*map(number, strides)] if strides else None)

        inputs = {each.name: array(each, each.strides) for each in stored.inputs}
        return kind(
            stored.name,
            inputs,
            {table.name: Table(array(table), table.data) for table in stored.tables},
            tuple(_decode_stage(stage, inputs, number) for stage in stored.stages),
            tuple(Output(x.stage, x.field, as_shape([*map(number, x.shape)]), x.unrounded) for x in stored.outputs),
            stored.returns_tuple,
            as_allowances(stored.allow),
            frozenset(stored.intermediates),
            frozenset(stored.cached),
        )
    except Mismatch as error:
        raise FormatError(f"the pipeline is damaged: its {error}") from None
    except (FormatError, LimitError):
        raise
    except (Error, LookupError, RecursionError, TypeError, ValueError) as error:
        raise FormatError(f"the pipeline is damaged: {type(error).__name__}: {error}") from None


def _encode_stage(stage: Stage) -> dict[str, Any]:
    reducer = stage.reducer
    roots = {"body": stage.body}
    if reducer:
        roots |= {"identity": reducer.identity, "combine": reducer.combine, "finish": reducer.finish}
    numbers = {node: n for n, node in enumerate(walk(root for group in roots.values() for root in group))}
    return {
        "name": stage.name,
        "axes": [[axis.name, _number(axis.extent)] for axis in stage.axes],
        "reduce_axes": [[axis.name, _number(axis.extent)] for axis in stage.reduce_axes],
        "scan_axis": stage.scan_axis.name if stage.scan_axis else None,
        "reducer": {"kind": reducer.kind, "commutative": reducer.commutative} if reducer else None,
        "nodes": [_encode_node(node, numbers) for node in numbers],
        **{key: [numbers[root] for root in group] for key, group in roots.items()},
        **({"into": stage.sink.into} if stage.sink else {}),
    }


def _encode_node(node: Expr, numbers: Mapping[Expr, int]) -> list[Any]:
    def atom(value: Atom) -> Any:
        if isinstance(value, Var):
            return value.name
        if isinstance(value, Lookup):
            return ["lookup", numbers[value.value], _number(value.extent)]
        return ["div" if isinstance(value, Div) else "mod", index(value.operand), _number(value.divisor)]

    def index(value: Index) -> list[Any]:
        return [_number(value.constant), *([_number(factor), atom(term)] for term, factor in value.ordered_terms())]

    match node:
        case Const() if not is_fixed(node.value):
            return ["formula", node.dtype.name, str(node.value)]
        case Const():
            # As text, because JSON has no infinities and other readers lose the low bits of an int64.
            return ["const", node.dtype.name, repr(node.value if node.dtype.is_float else int(node.value))]
        case Param():
            return ["param", node.dtype.name, node.position]
        case IndexValue():
            return ["index", node.dtype.name, index(node.index)]
        case Load():
            return ["load", node.dtype.name, node.tensor, node.field, [index(value) for value in node.at]]
    assert isinstance(node, Op)
    return ["op", node.dtype.name, node.name, [numbers[operand] for operand in node.operands]]


def _decode_stage(stored: _StoredStage, inputs: Mapping[str, Spec], number: Callable[[_Number], Any]) -> Stage:
    axes, reduce_axes = (
        tuple(Var(name, number(extent)) for name, extent in group) for group in (stored.axes, stored.reduce_axes)
    )
    by_name = {axis.name: axis for axis in axes + reduce_axes}
    nodes: list[Expr] = []
    for entry in stored.nodes:
        nodes.append(_decode_node(entry, nodes, by_name, number))

    def roots(positions: Sequence[int]) -> tuple[Any, ...]:
        return tuple(nodes[position] for position in positions)

    reducer = None
    if stored.reducer:
        if not (stored.identity and stored.combine and stored.finish):
            raise ValueError(f"the reducer of stage {stored.name!r} lacks its identity, combine or finish")
        functions = roots(stored.identity), roots(stored.combine), roots(stored.finish)
        reducer = Monoid(stored.reducer.kind, *functions, stored.reducer.commutative)
        if reducer.kind in ARG_KINDS:
            reducer = replace(reducer, batch=arg_extreme(reducer.kind, *(f.dtype for f in reducer.identity)).batch)
    scan_axis = None if stored.scan_axis is None else by_name[stored.scan_axis]
    sink = None if stored.into is None else Sink(inputs[stored.into].shape, stored.into)
    return Stage(stored.name, axes, roots(stored.body), reduce_axes, reducer, scan_axis, sink)


def _decode_node(
    entry: Sequence[Any], nodes: Sequence[Expr], axes: Mapping[str, Var], number: Callable[[_Number], Any]
) -> Expr:
    def atom(value: Any) -> Index:
        if isinstance(value, str):
            return axes[value].index
        kind, operand, amount = value
        if kind == "lookup":
            return Index({Lookup(nodes[operand], number(amount)): 1})
        divisor: int = number(amount)
        return index(operand) // divisor if kind == "div" else index(operand) % divisor

    def index(value: Sequence[Any]) -> Index:
        return Index.sum(((atom(term), number(coefficient)) for coefficient, term in value[1:]), number(value[0]))

    dtype = as_dtype(entry[1])
    match [entry[0], *entry[2:]]:
        case ["const", text]:
            return constant(float(text) if dtype.is_float else int(text), dtype)
        case ["formula", str(text)]:
            return constant(number(text), dtype)
        case ["param", int(position)]:
            return Param(dtype, position)
        case ["index", value]:
            return IndexValue(dtype, index(value))
        case ["load", str(tensor), int(field), at]:
            return Load(dtype, tensor, field, tuple(index(value) for value in at))
        case ["op", name, operands] if name in OPERATIONS:
            return Op(dtype, name, tuple(nodes[position] for position in operands))
    raise ValueError(f"unknown expression {entry!r}")
