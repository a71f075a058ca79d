"""The `hlsl` format: compute shaders for Shader Model 5.0, and a manifest of how to run them."""

from __future__ import annotations

import json
from typing import Final

from loopwright.codegen.common.identifiers import identifier
from loopwright.codegen.lower import lower
from loopwright.codegen.shaders import check_schedule, print_hlsl
from loopwright.exports.common import shader_manifest
from loopwright.exports.common.request import Request
from loopwright.exports.common.text import needs, render
from loopwright.ir.hardware.target import D3D11

MANIFEST_FORMAT: Final = "loopwright.hlsl"
MANIFEST_VERSION: Final = 1


def files(request: Request) -> dict[str, str]:
    schedule, stem = request.schedule, identifier(request.name)
    check_schedule(schedule, "hlsl")
    shaders = print_hlsl(lower(schedule.plan))
    dispatches = shader_manifest.dispatches(shaders)
    for binding in (binding for dispatch in dispatches for binding in dispatch["bindings"]):
        binding["register"] = f"{'u' if binding['written'] else 't'}{binding['slot']}"
    provenance = request.provenance
    if request.measurement is not None and not schedule.target.is_cuda:
        provenance += " It was measured as WGSL, and not as this HLSL."
    facts = {
        "name": request.name,
        "provenance": provenance,
        "source": f"{stem}.hlsl",
        "profile": D3D11.architecture,
        "buffers": shader_manifest.buffers(schedule.pipeline, shaders),
        "dispatches": dispatches,
    }
    manifest = {"format": MANIFEST_FORMAT, "version": MANIFEST_VERSION, **facts}
    return {
        f"{stem}.hlsl": render(
            "hlsl/shader.hlsl.jinja", stem=stem, arrays=needs(schedule), text=shaders.source, **facts
        ),
        f"{stem}.json": json.dumps(manifest, indent=1) + "\n",
    }
