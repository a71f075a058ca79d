"""The graph of a PyTorch function or module, by `torch.export`, and its pipeline."""

from __future__ import annotations

import functools
import inspect
import keyword
import re
import traceback
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Final, NamedTuple

import numpy as np
import torch
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.export.graph_signature import InputKind, OutputKind

from loopwright.aten.calling import Flat, line_among
from loopwright.aten.lowering import pipeline_of
from loopwright.aten.operators import OPERATORS
from loopwright.aten.programs import is_number, program_of
from loopwright.aten.sizes import Sizes, our_type, torch_type
from loopwright.ir.algebra.index import row_major_strides
from loopwright.ir.algebra.sizes import Size, Symbolic, at
from loopwright.ir.algebra.unknowns import is_fixed
from loopwright.ir.pipeline.pipeline import Pipeline
from loopwright.ir.pipeline.stage import Spec, spec
from loopwright.ir.tracing.array import as_traced
from loopwright.support.errors import ArgumentError, TraceError
from loopwright.support.names import fresh

_ASSERTIONS: Final = re.compile(r"aten\.(_assert_tensor_metadata|_assert_scalar|sym_constrain_range\w*)\.")
"""What `torch.export` adds to test types and sizes, which a pipeline's own specs test."""


class Exported(NamedTuple):
    name: str
    program: Any
    """PyTorch's, which takes every tensor as an argument."""
    inputs: dict[str, Spec]
    examples: list[Any]
    """A fake tensor for each input."""
    parameters: range
    """The positions of the module's parameters."""


def exported(function: Callable[..., Any], examples: Sequence[Any]) -> Exported:
    """Export a function or a module for tensors like `examples`, which may be specs. No values are read."""
    if not callable(function) or isinstance(function, type):
        raise ArgumentError(f"expected a PyTorch function or an instance of a module, not {function!r}")
    is_module = isinstance(function, torch.nn.Module)
    name = type(function).__name__ if is_module else getattr(function, "__name__", "pipeline").strip("<>")
    module: Any = function if is_module else torch.nn.Module()
    weights = dict(module.named_parameters())
    state = weights | dict(module.named_buffers())
    given = [*examples, *state.values()]
    names = _distinct([*_argument_names(module.forward if is_module else function, name, len(examples)), *state])
    inputs = {key: _as_spec(key, value) for key, value in zip(names, given, strict=True)}
    devices = (x.device for x in given if isinstance(x, torch.Tensor) and not x.is_meta)
    fakes, shapes = _fakes(inputs.values(), next(devices, torch.device("cpu")))
    try:
        with warnings.catch_warnings(action="ignore"):
            flat = Flat(function, [*state.values()])
            program = torch.export.export(flat, tuple(fakes), dynamic_shapes=shapes, strict=False)
    except Exception as error:
        cause = (str(error).strip() or type(error).__name__).split("\n\n")[0]
        line = line_among(reversed([*traceback.walk_tb(error.__traceback__)]))
        raise TraceError(f"PyTorch cannot export {name}: {cause}{line}") from error
    if any(isinstance(constant, FakeTensor) for constant in program.constants.values()):  # PyTorch would crash on it
        raise TraceError(f"{name} uses a tensor that PyTorch cannot follow back to the inputs")
    return Exported(name, program, inputs, fakes, range(len(examples), len(examples) + len(weights)))


def _argument_names(function: Callable[..., Any], name: str, count: int) -> list[str]:
    try:
        signature = inspect.signature(function)
    except ValueError:  # one of PyTorch's builtins
        return ["x"] * count
    try:
        bound = signature.bind(*range(count)).arguments
    except TypeError as error:
        raise ArgumentError(f"{name} cannot take {count} input(s): {error}") from None
    return [key for key, value in bound.items() for _ in (value if isinstance(value, tuple) else [value])]


def _distinct(names: Iterable[str]) -> list[str]:
    found: dict[str, None] = {}
    for name in (re.sub(r"\W", "_", name, flags=re.ASCII) for name in names):
        found[fresh(name if name.isidentifier() and not keyword.iskeyword(name) else f"_{name}", found)] = None
    return list(found)


def _as_spec(name: str, value: Any) -> Spec:
    if isinstance(value, Spec):
        return value
    if not isinstance(value, torch.Tensor):
        raise ArgumentError(
            f"input {name!r} must be a tensor or an lw.spec, not {type(value).__name__}; "
            "bind any other argument first, as with functools.partial"
        )
    try:
        laid_out = spec(tuple(value.shape), (plain := Sizes().spec(value)).dtype, value.stride())
    except TraceError as error:
        raise ArgumentError(f"input {name!r}: {error}") from None
    return plain if laid_out.may_overlap_itself else laid_out


def _fakes(specs: Iterable[Spec], device: Any) -> tuple[list[Any], Any]:
    """Return a fake tensor for each spec, and the `dynamic_shapes` that tell `torch.export` of their sizes."""
    specs = list(specs)
    extents = [extent for each in specs for extent in each.shape if isinstance(extent, Symbolic)]
    sizes = {leaf.name: leaf for extent in extents for leaf in extent.leaves}
    values = {
        name: size.between(min(size.most, 7 + 2 * n), size.most).least for n, (name, size) in enumerate(sizes.items())
    }
    dims = {
        name: torch.export.Dim(name, min=x.least // x.multiple, max=x.most // x.multiple) for name, x in sizes.items()
    }

    def dim(extent: Any) -> Any:
        if is_fixed(extent):
            return torch.export.Dim.STATIC
        if len(extent.leaves) > 1:
            raise ArgumentError(f"torch.export takes an extent that follows from one size, and not {extent}")
        (size,) = extent.leaves
        start = at(extent, {size.name: 0})
        step = at(extent, {size.name: size.multiple}) - start
        scaled = dims[size.name] if step == 1 else step * dims[size.name]
        return scaled + start if start else scaled

    with FakeTensorMode(allow_non_fake_inputs=True):
        fixed = [each.at(values) for each in specs]
        layouts = [(x.shape, x.strides or row_major_strides(x.shape), torch_type(x.dtype)) for x in fixed]
        fakes = [torch.empty_strided(shape, strides, dtype=dtype, device=device) for shape, strides, dtype in layouts]
    return fakes, (tuple(tuple(map(dim, each.shape)) for each in specs),) if sizes else None


@functools.cache
def _decompositions() -> dict[Any, Any]:
    """Return all of PyTorch's decompositions, except those of the operators that have a lowering."""
    table = {op: x for op, x in torch._decomp.decomposition_table.items() if isinstance(op, torch._ops.OpOverload)}
    table |= torch.export.default_decompositions().materialize()
    return {op: function for op, function in table.items() if str(op).removesuffix(".default") not in OPERATORS}


def from_torch(function: Callable[..., Any], examples: Sequence[Any], allow: Iterable[str]) -> Pipeline:
    found = exported(function, examples)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = found.program.run_decompositions(dict(_decompositions()))
    except Exception as error:
        raise TraceError(f"PyTorch cannot decompose {found.name}: {error}") from error
    signature, nodes = program.graph_signature, list(program.graph.nodes)
    kinds = dict(zip(nodes, signature.input_specs, strict=False))
    arguments = [node for node, x in kinds.items() if x.kind is InputKind.USER_INPUT]
    held = {**program.state_dict, **program.constants}
    constants = {node: held[x.target] for node, x in kinds.items() if x.target in held and node.users}
    sizes = Sizes(_symbols(arguments, found.inputs.values()))
    inputs = dict(zip(arguments, found.inputs.items(), strict=True))
    inputs |= {node: (node.name, sizes.spec(value)) for node, value in constants.items()}
    calls = [x for x in nodes if x.op == "call_function" and not is_number(x) and not _ASSERTIONS.match(str(x.target))]
    results = [(node, x) for node, x in zip(nodes[-1].args[0], signature.output_specs, strict=True) if node is not None]
    whole = program_of(inputs, calls, [node for node, _ in results], sizes)
    names = [node.name for node in arguments]

    def finish(arrays: Sequence[Any], outputs: list[Any]) -> Any:
        returned = [x.copy() for x, (_, kind) in zip(outputs, results, strict=True)]
        for value, (_, kind) in zip(returned, results, strict=True):
            if kind.kind is OutputKind.USER_INPUT_MUTATION:
                arrays[names.index(kind.target)][...] = value
            elif kind.kind is not OutputKind.USER_OUTPUT:
                raise TraceError(f"{found.name} changes {kind.target}, which is neither an argument nor a buffer")
        returned = [x for x, (_, kind) in zip(returned, results, strict=True) if kind.kind is OutputKind.USER_OUTPUT]
        return (returned or [None])[0] if program.call_spec.out_spec.is_leaf() else tuple(returned)

    tables = [functools.partial(_table, value) for value in constants.values()]
    pipeline = pipeline_of(found.name, whole._replace(inputs=found.inputs), finish, allow, tables)
    pipeline.check_at_most()
    return pipeline


def _symbols(arguments: Sequence[Any], specs: Iterable[Spec]) -> dict[Any, Any]:
    """Return what each of the graph's symbols stands for: a size, divided by its multiple."""
    found: dict[Any, Any] = {}
    for node, described in zip(arguments, specs, strict=True):
        for theirs, ours in zip(node.meta["val"].shape, described.shape, strict=True):
            if isinstance(ours, Symbolic) and isinstance(theirs, torch.SymInt):
                size: Size = ours.leaves[0]
                found |= dict.fromkeys(theirs.node.expr.free_symbols, size // size.multiple)
    return found


def _table(tensor: Any) -> Any:
    """Return a tensor that the function holds as a constant array."""
    raw = tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
    try:
        return as_traced(np.asarray(raw.view(our_type(tensor.dtype).numpy).reshape(tensor.shape)))
    except ArgumentError as error:
        raise TraceError(f"{error}; a module can register it as a buffer") from None
