"""Running a function on traced arrays."""

from __future__ import annotations

import inspect
import linecache
import traceback
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from loopwright.ir.algebra.dtypes import FLOAT64
from loopwright.ir.algebra.expr import Load, walk
from loopwright.ir.pipeline.pipeline import Pipeline
from loopwright.ir.pipeline.stage import Spec, spec
from loopwright.ir.pipeline.stage_graph import as_allowances
from loopwright.ir.tracing.array import Traced, as_traced
from loopwright.ir.tracing.folding import to_pipeline
from loopwright.ir.tracing.recording import Recording, axes_of
from loopwright.support import limits
from loopwright.support.errors import ArgumentError, Error, TraceError
from loopwright.support.names import fresh


def trace(function: Callable[..., Any], *inputs: Any, allow: Iterable[str] = ()) -> Pipeline:
    """Turn a NumPy function into a pipeline, for inputs given as `spec`s or as example arrays.

    A tuple returned is several outputs. `allow` names the looser arithmetic that kernels may use.
    """
    if not callable(function):
        raise ArgumentError(f"expected a function to trace, not {type(function).__name__}")
    name, allowed = getattr(function, "__name__", "pipeline").strip("<>"), as_allowances(allow)
    limits.INPUTS.check(name, len(inputs))
    specs = {key: _as_spec(key, value) for key, value in zip(_names(function, name, inputs), inputs, strict=True)}
    recording = Recording(specs)
    with recording.active():
        arguments = [
            Traced(spec.shape, Load(spec.dtype, key, 0, tuple(axis.index for axis in axes_of(spec.shape))))
            for key, spec in specs.items()
        ]
        try:
            returned = function(*arguments)
        except Exception as error:
            cause = error if isinstance(error, Error) else f"{type(error).__name__}: {error}"
            raise TraceError(f"{cause}{_users_line(error)}") from error
        several = isinstance(returned, tuple | list)
        values = list(returned) if several else [returned]
        if not values or not all(hasattr(value, "shape") or isinstance(value, int | float) for value in values):
            raise TraceError(f"{name} must return an array or a tuple of arrays, but returned {returned!r}")
        results = [as_traced(value) for value in values]
    pipeline = to_pipeline(name, recording, results, several, allowed)
    _warn_of_float64(pipeline)
    return pipeline


def _names(function: Callable[..., Any], name: str, inputs: Sequence[Any]) -> list[str]:
    try:
        signature = inspect.signature(function)
    except ValueError:  # a builtin, such as a ufunc
        signature = inspect.signature(lambda *x: None)
    try:
        bound = signature.bind(*inputs)
    except TypeError as error:
        raise ArgumentError(f"{name}{signature} cannot take {len(inputs)} input(s): {error}") from None
    names: dict[str, None] = {}
    for key, value in bound.arguments.items():
        is_several = signature.parameters[key].kind is inspect.Parameter.VAR_POSITIONAL
        for _ in range(len(value) if is_several else 1):
            names[fresh(key, names)] = None
    return list(names)


def _as_spec(name: str, value: Any) -> Spec:
    if isinstance(value, Spec):
        return value
    if not (hasattr(value, "shape") and hasattr(value, "dtype")):
        raise ArgumentError(f"input {name!r} must be an array or an lw.spec(shape, dtype), not {value!r}")
    try:
        return spec(tuple(value.shape), value.dtype)
    except ArgumentError as error:
        raise ArgumentError(f"input {name!r}: {error}") from None


def _users_line(error: Exception) -> str:
    """The innermost line on the way to `error` that is neither ours nor NumPy's."""
    for frame, number in reversed(list(traceback.walk_tb(error.__traceback__))):
        if frame.f_globals.get("__name__", "").partition(".")[0] not in ("loopwright", "numpy"):
            path = frame.f_code.co_filename
            text = linecache.getline(path, number).strip()
            return f"\n  at {path}, line {number}" + (f": {text}" if text else "")
    return ""


def _warn_of_float64(pipeline: Pipeline) -> None:
    if any(spec.dtype is FLOAT64 for spec in pipeline.inputs.values()):
        return
    for stage in pipeline.stages:
        if FLOAT64 in stage.dtypes or any(node.dtype is FLOAT64 for node in walk(stage.body)):
            warnings.warn(
                f"stage {stage.name!r} computes in float64, which is slow on a GPU, though no input is float64. "
                "NumPy scalars and arrays such as np.sqrt(2) widen floats, and so do integers; "
                "use Python numbers, or astype",
                stacklevel=3,
            )
            return
