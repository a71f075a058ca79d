"""The format `halide`: the algorithm and, apart from it, the schedule, in Python and as a C++ generator."""

from __future__ import annotations

import re
import textwrap
from typing import Any, Final, NamedTuple

from loopwright.codegen.common.identifiers import Identifiers
from loopwright.codegen.halide.algorithm import Algorithm
from loopwright.codegen.halide.cpp import CppPrinter
from loopwright.codegen.halide.history import needs_of
from loopwright.codegen.halide.names import RESERVED
from loopwright.codegen.halide.scalars import stored_type
from loopwright.codegen.halide.scheduling import Directives
from loopwright.exports.common.library_names import c_name
from loopwright.exports.common.request import Request
from loopwright.exports.common.text import needs, render
from loopwright.ir.hardware.target import VECTOR_BYTES
from loopwright.ir.pipeline.stage import Spec
from loopwright.support.errors import ExportError

_CPP_TYPES: Final = {
    "float64": "double", "float32": "float", "float16": "hl::float16_t", "bfloat16": "uint16_t", "bool": "bool",
}  # fmt: skip
"""The C++ type of each element that is not an integer."""
_NEWEST_CAPABILITY: Final = 86
"""The newest compute capability that Halide 21 knows. The driver compiles its PTX for later cards."""
_WIDTH: Final = 110


class _Buffer(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: str
    halide_type: str
    cpp_type: str
    spec: Spec
    """The array as NumPy sees it. `shape` is that of its buffer, which for one with strides is its storage."""


def _buffer(name: str, spec: Spec) -> _Buffer:
    dtype = spec.dtype.name
    return _Buffer(name, spec.storage.shape, dtype, stored_type(spec.dtype), _CPP_TYPES.get(dtype, f"{dtype}_t"), spec)


def files(request: Request) -> dict[str, str]:
    request.require_rounded_arrays("halide")
    schedule, pipeline = request.schedule, request.schedule.pipeline
    if not schedule.target.is_cuda:
        raise ExportError(
            f"the halide format is for CUDA targets, and this schedule is for {schedule.target.name}; "
            "use `tune --for halide`"
        )
    algorithm = Algorithm(pipeline, needs_of(schedule))
    algorithm_variables = list(algorithm.names.variables)
    directives = Directives(schedule, algorithm)
    name = c_name(Identifiers(RESERVED).of("name", request.name))  # the generator makes a C function of it
    inputs = [_buffer(algorithm.arrays[argument], spec) for argument, spec in pipeline.inputs.items()]
    used = set(re.findall(r"\w+", "\n".join([*directives.lines, *directives.gpu_lines])))
    common: dict[str, Any] = {
        "name": name,
        "provenance": request.provenance,
        "needs": needs(schedule),
        "alignment": VECTOR_BYTES,
        "capability": _NEWEST_CAPABILITY if schedule.target.capability >= _NEWEST_CAPABILITY else 80,
        "host": "host" if algorithm.has_float_atomics else "host-strict_float",
        "dropped": directives.dropped,
        "ordered": directives.ordered,
        "inputs": inputs,
        "changed": [list(pipeline.inputs).index(argument) for argument in pipeline.updates],
        "returned": len(pipeline.returned_specs),
        "outputs": list(map(_buffer, algorithm.results, algorithm.result_specs)),
        "used": used,
        "algorithm_variables": algorithm_variables,
        "schedule_variables": [variable for variable in algorithm.names.variables if variable in used],
        "reduction_variables": algorithm.names.reduction_variables,
        "funcs": algorithm.funcs,
        "domains": algorithm.domains,
        "scheduled": [*algorithm.results, *(each for each in algorithm.funcs + algorithm.domains if each in used)],
        "tables": [(table, bits, _numbers(values)) for table, (bits, values) in algorithm.tables.items()],
        "has_bfloat16": any(
            spec.dtype.name == "bfloat16" for spec in (*pipeline.inputs.values(), *pipeline.output_specs)
        ),
    }
    python = {
        "helpers": algorithm.helpers,
        "algorithm": algorithm.lines,
        "layouts": algorithm.layouts,
        "directives": directives.lines,
        "gpu_directives": directives.gpu_lines,
    }
    printer = CppPrinter(algorithm.domains)
    cpp = {
        "helpers": list(map(printer.function, algorithm.helpers)),
        "algorithm": printer.statements(algorithm.lines, "hl::Expr"),
        **{part: printer.statements(python[part], "hl::Func") for part in ("layouts", "directives", "gpu_directives")},
    }
    returned = {"shapes": [spec.shape for spec in pipeline.returned_specs], "returns_tuple": pipeline.returns_tuple}
    return {
        f"{name}_halide.py": render("halide/module.py.jinja", **common, **python, **returned),
        f"{name}_generator.cpp": render("halide/generator.cpp.jinja", **common, **cpp),
    }


def _numbers(values: list[int]) -> list[str]:
    return textwrap.wrap(" ".join(f"{value:#x}," for value in values), _WIDTH)
