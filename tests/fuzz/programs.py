"""A NumPy function as data, so that it can be printed, stored, shrunk, traced, and run by NumPy itself."""

import functools
import itertools
import re
import warnings
from typing import NamedTuple

import numpy as np

import loopwright as lw
from loopwright.ir.algebra.dtypes import as_dtype, round_to
from support.running import quietly_traced

REDUCERS = {
    "two_largest": lw.Reducer(
        (-np.inf, -np.inf),
        lambda a, b: (np.maximum(a[0], b[0]), np.maximum(np.minimum(a[0], b[0]), np.maximum(a[1], b[1]))),
        lift=lambda x: (np.fmax(x, np.float32(-np.inf)), -np.inf),  # in e4m3, a plain -inf is NaN
        finish=lambda state: state[1],
        commutative=True,
    ),
    "last_positive": lw.Reducer(0.0, lambda a, b: np.where(b > 0, b, a), lift=lambda x: np.where(x > 0, x, 0)),
    "recurrence": lw.Reducer(
        (1.0, 0.0),
        lambda a, b: (a[0] * b[0], a[1] * b[0] + b[1]),
        lift=lambda x: (1 / (1 + abs(x)), x),
        finish=lambda state: state[1],
    ),
    # Any term out of its place changes it, and it is exact.
    "digest": lw.Reducer(
        (1, 0),
        lambda a, b: (a[0] * b[0], a[1] * b[0] + b[1]),
        lift=lambda x: (31, x.astype(np.int64)),
        finish=lambda state: state[1],
    ),
}


class Unfit(Exception):
    """The move does not suit the value in hand."""


def kind(line):
    return as_dtype(line.dtype).kind


class Line(NamedTuple):
    """`name = text`, where `{0}`, `{1}`, ... stand for the operands. An input has no text."""

    name: str
    shape: tuple
    dtype: str
    text: str = ""
    operands: tuple = ()
    strides: tuple | None = None

    @property
    def spec(self):
        return lw.spec(self.shape, self.dtype, self.strides)


class Program(NamedTuple):
    lines: tuple
    returned: tuple
    allow: tuple = ()
    effects: tuple = ()
    """The lines that write into an argument, and so count though nothing may read them."""
    gradients: str = ""
    """"only" or "too" if the pipeline is the function's `lw.vjp`, without or with its results."""
    ranges: tuple = ()
    """The name, least, most and multiple of each size. It takes the place of its most, wherever that number stands."""
    library: str = "numpy"

    @classmethod
    def from_lists(cls, lines, returned, allow, effects, gradients, ranges=(), library="numpy"):
        lines = (
            Line(name, tuple(shape), dtype, text, tuple(used), strides and tuple(strides))
            for name, shape, dtype, text, used, strides in lines
        )
        ranges = tuple(map(tuple, ranges))
        return cls(tuple(lines), tuple(returned), tuple(allow), tuple(effects), gradients, ranges, library)

    def at(self, sizes):
        """The program with these numbers, or `lw.Size`s, for its sizes."""
        values = {most: sizes[name] for name, _, most, _ in self.ranges}

        def changed(line):
            text = re.sub(r"(?<![\w.{])\d+(?![\w.}])", lambda x: str(values.get(int(x[0]), x[0])), line.text)
            return line._replace(text=text, shape=tuple(values.get(extent, extent) for extent in line.shape))

        return self._replace(lines=tuple(map(changed, self.lines)), ranges=())

    @property
    def inputs(self):
        return [line for line in self.lines if not line.text]

    @property
    def has_lengths(self):
        """Whether a line may compare positions with an integer argument."""
        whole = {line.name for line in self.inputs if kind(line) == "int"}
        return any("arange" in line.text and not whole.isdisjoint(line.operands) for line in self.lines)

    @property
    def source(self):
        body = [f"{line.name} = {line.text.format(*line.operands)}" for line in self.lines if line.text]
        head = f"def fuzzed({', '.join(line.name for line in self.inputs)}):"
        return "\n    ".join([head, *body, f"return {', '.join(self.returned)}," if self.returned else "return"])

    def pruned(self):
        needed = {*self.returned, *self.effects}
        for line in reversed(self.lines):
            needed.update(line.operands if line.name in needed else ())
        return self._replace(lines=tuple(line for line in self.lines if line.name in needed))

    def traced(self):
        sizes = {name: lw.Size(name, least, most, multiple=multiple) for name, least, most, multiple in self.ranges}
        own = self.at(sizes) if sizes else self
        forward = quietly_traced(
            _function(own.source, _TRACED | sizes), *(x.spec for x in own.inputs), allow=self.allow
        )
        return lw.vjp(forward, results=self.gradients == "too") if self.gradients else forward

    def by_numpy(self, *arrays):
        """With every float in float64, and so with none of our code but the rounding of `cast`. It may change them."""
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            return tuple(map(np.asarray, _function(self.source, _PLAIN)(*arrays) or ()))

    def __str__(self):
        inputs = ", ".join(f"{line.name}: {line.spec}" for line in self.inputs)
        return f"{self.source}\n# {inputs}; allow={self.allow}{f'; ranges {self.ranges}' * bool(self.ranges)}" + (
            f"; gradients {self.gradients}" if self.gradients else ""
        )


def _function(source, helpers):
    names = {"np": np, "lw": lw, "windows": np.lib.stride_tricks.sliding_window_view}
    names |= {"written": _written, "combined": _combined, **helpers}
    exec(source, names)
    return names["fuzzed"]


def _written(target, key, operator, value):
    if operator == "=":
        target[key] = value
    elif operator == "+=":
        target[key] += value
    else:
        target[key] *= value
    return target


def _combined(ufunc, target, key, values):
    ufunc.at(target, key, values)
    return target


def _combined_widely(ufunc, target, key, values):
    """NumPy would round to a float64 target's last bit after each term, which errs more than a kernel may."""
    if ufunc is not np.add or target.dtype != np.float64:
        return _combined(ufunc, target, key, values)
    target[...] = _combined(ufunc, target.astype(np.longdouble), key, values)
    return target


def _wide_bits(x, source, wanted):
    viewed = np.array(x).astype(as_dtype(source).numpy).view(as_dtype(wanted).numpy)
    return viewed.astype(np.float64) if as_dtype(wanted).is_float else viewed


def _table(shape, dtype):
    return (np.arange(np.prod(shape, dtype=int)).reshape(shape) * 5 % 7 - 3).astype(as_dtype(dtype).numpy)


def _wide_cast(x, dtype):
    x, dtype = np.asarray(x), as_dtype(dtype)
    return round_to(np, x.astype(np.float64), dtype) if dtype.is_float else x.astype(dtype.numpy)


def _term_by_term(name, x, axis):
    """The results before the first term and after each, along the first axis."""
    reducer, terms = REDUCERS[name], np.moveaxis(x, axis, 0)
    states = itertools.accumulate(map(reducer.lift, terms), reducer.combine, initial=reducer.identity)
    return np.array([np.broadcast_to(reducer.finish(s) if reducer.finish else s, terms.shape[1:]) for s in states])


class _WithoutShortCuts:
    """NumPy, less the short cut by which BLAS gives 0 for a lone 0 times a NaN or an infinity."""

    def __getattr__(self, name):
        function = getattr(np, name)

        def product(a, b, *axes):
            is_scaling = 1 in (np.size(a), np.size(b)) and np.result_type(a, b) == np.float64
            return np.float64(function(np.longdouble(a), b, *axes)) if is_scaling else function(a, b, *axes)

        return product if name in ("dot", "inner", "tensordot") else function


_TRACED = {
    "cast": lambda x, dtype: x.astype(as_dtype(dtype).numpy),
    "bits": lambda x, source, wanted: x.view(as_dtype(wanted).numpy).copy(),
    "table": _table,
    "fold": lambda name, x, axis: REDUCERS[name](x, axis=axis),
    "scan": lambda name, x, axis: REDUCERS[name].accumulate(x, axis=axis),
}
_PLAIN = {
    "combined": _combined_widely,
    "np": _WithoutShortCuts(),
    "cast": _wide_cast,
    "bits": _wide_bits,
    "table": lambda shape, dtype: _wide_cast(_table(shape, dtype), dtype),
    "fold": lambda name, x, axis: _term_by_term(name, x, axis)[-1],
    "scan": lambda name, x, axis: np.moveaxis(_term_by_term(name, x, axis)[1:], 0, axis),
}


@functools.lru_cache(maxsize=8)
def ranged_pipeline_of(program):
    return program.traced()


@functools.lru_cache(maxsize=8)
def pipeline_of(program):
    """With each size at its most."""
    return ranged_pipeline_of(program).at(**{name: most for name, _, most, _ in program.ranges})
