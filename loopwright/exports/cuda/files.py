"""The format `cuda`: kernels behind one C function, with a header, a CMake file and a self-check."""

from __future__ import annotations

import math
from typing import Final, NamedTuple

from loopwright.codegen.common.identifiers import Identifiers
from loopwright.codegen.cuda.helpers import INDEX_REPORT_DEFINITION
from loopwright.codegen.cuda.scalars import literal
from loopwright.codegen.kernel_ir import WORKSPACE_ALIGNMENT
from loopwright.exports.common.launch_plan import Array, LaunchPlan, launch_plan
from loopwright.exports.common.library_names import c_name
from loopwright.exports.common.request import Request
from loopwright.exports.common.samples import POOL_SIZE, blind_outputs, probes
from loopwright.exports.common.text import needs, render
from loopwright.ir.algebra.dtypes import FLOAT32, FLOAT64, INT32, INT64

_C_TYPES: Final = {FLOAT64: "double", FLOAT32: "float", INT32: "int32_t", INT64: "int64_t"}
"""The C type of each element type that C99 and C++ share. Other arrays are passed as `void *`."""


class _Parameter(NamedTuple):
    name: str
    c_type: str
    array: Array


def files(request: Request) -> dict[str, str]:
    plan, name = launch_plan(request.schedule, "cuda"), c_name(request.name)
    values = {
        "name": name,
        "plan": plan,
        "parameters": _parameters(plan),
        "needs": needs(request.schedule),
        "provenance": request.provenance,
        "workspace_alignment": WORKSPACE_ALIGNMENT,
    }
    # With internal linkage, kernels of one name in two exports do not clash.
    kernels = plan.source.replace('extern "C" __global__', "static __global__")
    kernels = kernels.replace(INDEX_REPORT_DEFINITION, f"namespace {{ {INDEX_REPORT_DEFINITION} }}")
    known = probes(request.schedule.pipeline)
    return {
        f"{name}.h": render("cuda/header.h.jinja", **values),
        f"{name}.cu": render("cuda/library.cu.jinja", kernels=kernels, **values),
        f"{name}_check.cpp": render(
            "cuda/check.cpp.jinja",
            probes=known,
            blind=blind_outputs(known),
            pool_size=POOL_SIZE,
            number=_number,
            **values,
        ),
        "CMakeLists.txt": render("cuda/cmake.txt.jinja", **values),
    }


def _parameters(plan: LaunchPlan) -> list[_Parameter]:
    names = Identifiers(())
    return [
        _Parameter(
            names.of((prefix, number), prefix, array.label),
            qualifier + _C_TYPES.get(array.spec.dtype, "void"),
            array,
        )
        for prefix, qualifier, arrays in (("in", "const ", plan.inputs), ("out", "", plan.outputs))
        for number, array in enumerate(arrays)
    ]


def _number(value: float) -> str:
    if isinstance(value, int):
        return literal(value, INT64)
    if math.isinf(value):
        return "INFINITY" if value > 0 else "-INFINITY"
    return "NAN" if math.isnan(value) else repr(value)
