"""Loading and running printed WGSL on a wgpu device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Final

import numpy as np

from loopwright.codegen.shaders import Shaders
from loopwright.ir.plan.nodes import Memory
from loopwright.ir.schedule.schedule import Schedule
from loopwright.measure.binaries.shader_binary import as_wgsl, needed_limits
from loopwright.measure.webgpu.adapters import Adapter, choose_adapter
from loopwright.measure.webgpu.device import Bound, Device, Region, Stage, shared_device
from loopwright.support.errors import DeviceError

LLVMPIPE_LOOP_TURNS: Final = 65535
"""After this many iterations in one thread, Mesa's software driver silently exits every loop."""


def unsuited(adapter: Adapter, shaders: Shaders) -> str | None:
    """Return the reason why the adapter cannot run the shaders, or None if it can."""
    lacking = [f"the feature {name}" for name in shaders.features if name not in adapter.features]
    lacking += [
        f"{name} of {needed}, but has {adapter.limit(name)}"
        for name, needed in needed_limits(shaders).items()
        if needed > adapter.limit(name)
    ]
    if 0 < adapter.subgroup_lanes < shaders.subgroup_lanes:
        lacking.append(f"subgroups of at least {shaders.subgroup_lanes}, but has some of {adapter.subgroup_lanes}")
    turns = max((dispatch.loop_turns for dispatch in shaders.dispatches), default=0)
    if adapter.device.startswith("llvmpipe") and turns >= LLVMPIPE_LOOP_TURNS:
        lacking.append(f"{turns:,} turns of loops in one thread, but stops at {LLVMPIPE_LOOP_TURNS:,}")
    return f"to run this shader, {adapter.name} would need {'; '.join(lacking)}" if lacking else None


class Loaded:
    """Shaders that are compiled for a device."""

    def __init__(self, device: Device, shaders: Shaders) -> None:
        if reason := unsuited(device.adapter, shaders):
            raise DeviceError(reason)
        self._device, self.shaders = device, shaders
        self._compiled = device.compile([Stage(shaders.source, dispatch) for dispatch in shaders.dispatches])

    def allocate(self, memory: Memory) -> list[Region]:
        """Allocate the buffers of one kind of memory, and fill those that are constant tables."""
        return [
            self._device.upload(np.frombuffer(b.contents, np.uint8)) if b.contents else self._device.allocate(b.bytes)
            for b in self.shaders.buffers
            if b.memory is memory
        ]

    def bound(self, regions: Sequence[Region]) -> Bound:
        """Bind the shaders to `regions`: the inputs, the outputs, the workspace and the tables, in that order."""
        return self._compiled.bound(regions)

    def __call__(self, arrays: Sequence[np.ndarray[Any, Any]]) -> list[np.ndarray[Any, Any]]:
        """Run the shaders, and return the bytes of each output, padding included."""
        inputs, outputs, workspace, tables = map(
            self.allocate, (Memory.INPUT, Memory.OUTPUT, Memory.WORKSPACE, Memory.TABLE)
        )
        for region, array in zip(inputs, arrays, strict=True):
            self._device.write(region, array)
        self._device.submit(self.bound([*inputs, *outputs, *workspace, *tables]))
        return list(map(self._device.read, outputs))


def load(schedule: Schedule) -> Loaded:
    return Loaded(shared_device(choose_adapter()), as_wgsl(schedule))
