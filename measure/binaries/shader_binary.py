"""A schedule as WGSL, which stands in for machine code on WebGPU, and the limits that it needs of an adapter."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final

from loopwright.codegen.kernel_ir import Interface
from loopwright.codegen.lower import lower
from loopwright.codegen.shaders import Shaders, print_hlsl, print_wgsl
from loopwright.ir.hardware.target import WEBGPU, ShaderTarget
from loopwright.ir.schedule.schedule import Schedule
from loopwright.support.file_cache import digest

DEFAULT_LIMITS: Final = {
    "maxComputeInvocationsPerWorkgroup": WEBGPU.workgroup_threads,
    "maxComputeWorkgroupSizeX": WEBGPU.workgroup_threads,
    "maxComputeWorkgroupStorageSize": WEBGPU.workgroup_bytes,
    "maxComputeWorkgroupsPerDimension": WEBGPU.dimension_workgroups,
    "maxStorageBuffersPerShaderStage": WEBGPU.bound_buffers,
    "maxStorageBufferBindingSize": 128 << 20,
    "maxBufferSize": 256 << 20,
}
"""The limits that every WebGPU device is guaranteed to offer."""


@dataclass(frozen=True)
class ShaderBinary:
    shaders: Shaders
    interface: Interface | None = None
    """What the buffers hold, if the shader was made from a schedule. Checking each launch needs this."""

    registers = spill_bytes = None
    """WebGPU does not report register use or spills."""

    @property
    def code_hash(self) -> str:
        return digest(self.shaders.source, repr(self.shaders.dispatches), repr(self.shaders.buffers))

    @property
    def shared_bytes(self) -> int:
        return max((dispatch.workgroup_bytes for dispatch in self.shaders.dispatches), default=0)


def as_wgsl(schedule: Schedule) -> Shaders:
    return print_wgsl(lower(schedule.plan))


def in_own_language(schedule: Schedule) -> Shaders:
    """Print a schedule as HLSL or WGSL, whichever its target uses."""
    is_hlsl = isinstance(schedule.target, ShaderTarget) and schedule.target.language == "hlsl"
    return (print_hlsl if is_hlsl else print_wgsl)(lower(schedule.plan))


def needed_limits(shaders: Shaders) -> dict[str, int]:
    """Return the device limits that the shaders need, under WebGPU's names for them."""

    def most(values: Sequence[int]) -> int:
        return max(values, default=0)

    dispatches = shaders.dispatches
    threads, size = most([d.threads for d in dispatches]), most([buffer.bytes for buffer in shaders.buffers])
    return {
        "maxComputeInvocationsPerWorkgroup": threads,
        "maxComputeWorkgroupSizeX": threads,
        "maxComputeWorkgroupStorageSize": most([d.workgroup_bytes for d in dispatches]),
        "maxComputeWorkgroupsPerDimension": most([max(d.workgroups) for d in dispatches]),
        "maxStorageBuffersPerShaderStage": most([len(d.bindings) for d in dispatches]),
        "maxStorageBufferBindingSize": size,
        "maxBufferSize": size,
    }
