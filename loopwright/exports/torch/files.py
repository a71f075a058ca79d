"""The format `torch`: one module that compiles its kernels with NVRTC, and registers them as a PyTorch operator."""

from __future__ import annotations

from loopwright.codegen.common.identifiers import Identifiers
from loopwright.exports.common.formulas import PYTHON, Formulas
from loopwright.exports.common.launch_plan import launch_plan
from loopwright.exports.common.library_names import python_name
from loopwright.exports.common.request import Request
from loopwright.exports.common.text import needs, render
from loopwright.support.errors import ExportError
from loopwright.support.file_cache import digest


def files(request: Request) -> dict[str, str]:
    plan, name, names = launch_plan(request.schedule, "torch"), python_name(request.name), Identifiers(())
    for array in plan.inputs:
        if array.spec.offset:
            raise ExportError(
                f"input {array.label!r} has strides {array.spec.strides}, and no PyTorch tensor has a negative one; "
                "trace with positive strides and reverse the array inside the function, or export to cuda"
            )
    returns_tuple = request.schedule.pipeline.returns_tuple
    text = render(
        "torch/module.py.jinja",
        name=name,
        # So two exports of one name are two operators, and PyTorch's caches never take one for the other.
        namespace=f"loopwright_{digest(repr(plan), str(returns_tuple), *map(str, request.schedule.all_cases))[:12]}",
        plan=plan,
        schedule=request.schedule,
        f=Formulas(request.schedule.pipeline, PYTHON),
        arguments=[names.of(number, "in", array.label) for number, array in enumerate(plan.inputs)],
        returns_tuple=returns_tuple,
        needs=needs(request.schedule),
        provenance=request.provenance,
    )
    return {f"{name}.py": text}
