"""Float32 pipelines as a Halide user would write them, and what Halide's autoschedulers make of them.

Halide lists axes innermost first, the reverse of NumPy. Every output is a pointwise Func after its reduction, since
Li2018 copies the whole input of a reduction that is itself an output.
"""

from __future__ import annotations

import functools
import math
import operator
import re
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import halide as hl

TARGET = hl.Target("x86-64-linux-cuda-cuda_capability_86")
SMS = 132


class Program(NamedTuple):
    inputs: list[hl.ImageParam]
    outputs: list[hl.Func]


def _input(name: str, shape: Sequence[int]) -> hl.ImageParam:
    image = hl.ImageParam(hl.Float(32), len(shape), name)
    image.set_estimates([hl.Range(0, extent) for extent in shape[::-1]])
    _fix_shape(image, shape)
    return image


def _fix_shape(buffer: hl.OutputImageParam, shape: Sequence[int]) -> None:
    """Our kernels know their shapes and strides, so Halide's may too."""
    for axis, extent in enumerate(shape):
        buffer.dim(len(shape) - 1 - axis).set_bounds(0, extent).set_stride(math.prod(shape[axis + 1 :]))


def _variables(count: int) -> list[hl.Var]:
    return [hl.Var(f"v{number}") for number in range(count)]


def _output(name: str, shape: Sequence[int], value: Callable[..., hl.Expr]) -> hl.Func:
    """Define an output Func. `value` takes the indices in NumPy's order."""
    function, at = hl.Func(name), _variables(len(shape))
    function[at[::-1]] = value(*at)
    function.set_estimates([hl.Range(0, extent) for extent in shape[::-1]])
    _fix_shape(function.output_buffer(), shape)
    return function


def _reduced(name: str, shape: Sequence[int], axes: Sequence[int], term: Callable[..., hl.Expr], kind: str = "sum"):
    """Define a reduction over `axes`, and return it as a function of the remaining indices, in NumPy's order."""
    start, combine = {
        "sum": (0.0, operator.add),
        "max": (hl.Float(32).min(), hl.max),
        "min": (hl.Float(32).max(), hl.min),
    }[kind]
    domain, kept = hl.RDom([hl.Range(0, shape[axis]) for axis in axes[::-1]]), _variables(len(shape) - len(axes))
    left = iter(kept)
    at = [domain[axes[::-1].index(axis)] if axis in axes else next(left) for axis in range(len(shape))]
    function = hl.Func(name)
    function[kept[::-1]] = hl.cast(hl.Float(32), start)
    function[kept[::-1]] = combine(function[kept[::-1]], term(*at))
    return lambda *indices: function[list(indices[::-1])]


def _reader(image: hl.ImageParam) -> Callable[..., hl.Expr]:
    return lambda *indices: image[list(indices[::-1])]


def _left(shape: Sequence[int], axes: Sequence[int]) -> list[int]:
    return [extent for axis, extent in enumerate(shape) if axis not in axes]


def sums(shape: Sequence[int], *each_over: Sequence[int]) -> Program:
    x = _input("x", shape)
    totals = [_reduced(f"sum{number}", shape, axes, _reader(x)) for number, axes in enumerate(each_over)]
    return Program([x], [_output(f"out{n}", _left(shape, axes), totals[n]) for n, axes in enumerate(each_over)])


def variance_and_mean(shape: Sequence[int], axes: Sequence[int]) -> Program:
    x, count, left = _input("x", shape), math.prod(shape[axis] for axis in axes), _left(shape, axes)
    total = _reduced("sum", shape, axes, _reader(x))

    def square(*at: hl.Expr) -> hl.Expr:
        deviation = _reader(x)(*at) - total(*_left(at, axes)) / count
        return deviation * deviation

    squares = _reduced("squares", shape, axes, square)
    variance = _output("variance", left, lambda *at: squares(*at) / count)
    return Program([x], [variance, _output("mean", left, lambda *at: total(*at) / count)])


def softmax(shape: Sequence[int]) -> Program:
    x, exp = _input("x", shape), hl.Func("exp")
    row, column = _variables(2)
    exp[column, row] = hl.exp(x[column, row] - _reduced("max", shape, [1], _reader(x), "max")(row))
    total = _reduced("sum", shape, [1], _reader(exp))
    return Program([x], [_output("out", shape, lambda i, j: exp[j, i] / total(i))])


def product(m: int, n: int, k: int, kind: str = "sum") -> Program:
    """Define a matrix product, or with `kind="min"` the min-plus product."""
    a, b = _input("a", (m, k)), _input("b", (k, n))
    join = operator.mul if kind == "sum" else operator.add
    result = _reduced("product", (m, n, k), [2], lambda i, j, r: join(a[r, i], b[j, r]), kind)
    return Program([a, b], [_output("out", (m, n), result)])


def row_cumsum(shape: Sequence[int]) -> Program:
    x, running, at = _input("x", shape), hl.Func("running"), _variables(len(shape))
    along = hl.RDom([hl.Range(1, shape[-1] - 1)])
    running[at] = x[at]
    running[[along.x, *at[1:]]] += running[[along.x - 1, *at[1:]]]
    return Program([x], [_output("out", shape, _reader(running))])


_SQUARE, _CHANNELS = (8192, 8192), (64, 256, 3136)
CASES: dict[str, Callable[[], Program]] = {
    "row_sum": lambda: sums(_SQUARE, [1]),
    "col_sum": lambda: sums(_SQUARE, [0]),
    "full_sum": lambda: sums((1, 1 << 26), [1]),  # a scalar would be left on the host
    "short_rows": lambda: sums((1 << 20, 64), [1]),
    "long_rows": lambda: sums((16, 1 << 22), [1]),
    "channel_sum": lambda: sums(_CHANNELS, [0, 2]),
    "channel_var_mean": lambda: variance_and_mean(_CHANNELS, [0, 2]),
    "row_and_col_sum": lambda: sums(_SQUARE, [1], [0]),
    "softmax_f32": lambda: softmax(_SQUARE),
    "row_cumsum": lambda: row_cumsum(_SQUARE),
    "full_cumsum": lambda: row_cumsum((1, 1 << 26)),
    "sgemm_4096": lambda: product(4096, 4096, 4096),
    "sgemm_4092": lambda: product(4092, 4092, 4092),
    "sgemm_1024": lambda: product(1024, 1024, 1024),
    "sgemm_deep": lambda: product(256, 256, 131072),
    "min_plus": lambda: product(2048, 2048, 2048, "min"),
}
"""The cases of the catalogue's first set that are float32 throughout."""


@functools.cache
def _load(plugin: str) -> None:
    hl.load_plugin(str(next(Path(hl.__file__).parent.glob(f"lib*/libautoschedule_{plugin.lower()}.*"))))


def scheduled(program: Program, plugin: str, options: dict[str, object] | None = None) -> hl.Pipeline:
    """Apply the autoscheduler `plugin`, which is Li2018 or Anderson2021. This changes the program's Funcs."""
    _load(plugin)
    pipeline = hl.Pipeline(program.outputs)
    options = {key: str(value) for key, value in (options or {"parallelism": SMS}).items()}
    pipeline.apply_autoscheduler(TARGET, hl.AutoschedulerParams(plugin, options))
    return pipeline


def build_library(program: Program, plugin: str, path: Path) -> None:
    compile_library(scheduled(program, plugin), program.inputs, TARGET, path)


def compile_library(pipeline: hl.Pipeline, inputs: list[hl.ImageParam], target: hl.Target, path: Path) -> None:
    """Build a shared library with the function of `halide_call.cpp`. It runs where Halide is not installed."""
    headers = Path(hl.__file__).with_name("include")
    with tempfile.TemporaryDirectory() as folder:
        pipeline.compile_to_static_library(f"{folder}/pipeline", inputs, "pipeline", target)
        sources = [Path(__file__).with_name("halide_call.cpp"), f"{folder}/pipeline.a"]
        flags = ["-O2", "-shared", "-fPIC", "-s", "-I", headers, "-I", folder, "-ldl", "-lpthread"]
        subprocess.run(["c++", *sources, *flags, "-o", path], check=True)


def lowered(pipeline: hl.Pipeline, inputs: list[hl.ImageParam]) -> str:
    with tempfile.TemporaryDirectory() as folder:
        pipeline.compile_to_lowered_stmt(f"{folder}/p.stmt", inputs, hl.StmtOutputFormat.Text, TARGET)
        return Path(folder, "p.stmt").read_text()


class Launch(NamedTuple):
    stage: str
    is_update: bool
    blocks: int
    """The blocks of all its launches together, if a loop on the host repeats it."""
    threads: int


def launches(program: Program, plugin: str) -> list[Launch]:
    """Return the launches that an autoscheduler makes."""
    return launches_of(scheduled(program, plugin), program.inputs)


def launches_of(pipeline: hl.Pipeline, inputs: list[hl.ImageParam]) -> list[Launch]:
    """Return the launches of a scheduled pipeline, as read from Halide's lowered statement."""
    found, loops = [], dict[int, int]()
    for line in lowered(pipeline, inputs).splitlines():
        depth = len(line) - len(line.lstrip())
        loops = {outer: turns for outer, turns in loops.items() if outer < depth}
        if loop := re.match(r" *for \(.*, (\d+)\) \{", line):
            loops[depth] = int(loop[1])
        if call := re.search(r'halide_cuda_run\(.*?"_kernel_(\w+?)_s(\d)_\w*", ((?:\d+, ){6})', line):
            sizes = [int(size) for size in call[3].split(", ")[:6]]
            found.append(
                Launch(call[1], call[2] != "0", math.prod([*sizes[:3], *loops.values()]), math.prod(sizes[3:]))
            )
    return found
