"""A wgpu device: buffers, compiled dispatches, and their time by the device's own clock."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Final, NamedTuple

import numpy as np

from loopwright.codegen.shaders import Binding, Dispatch
from loopwright.ir.hardware.target import WORD_BYTES
from loopwright.measure.webgpu.adapters import WGPU_NAMES, Adapter, choose_adapter, import_wgpu
from loopwright.support.errors import CompileError, DeviceError, Error

_BLOCK_BYTES: Final = 4 << 20


class Stage(NamedTuple):
    code: str | bytes
    """WGSL or SPIR-V. Stages with the same code share a module."""
    dispatch: Dispatch


class Region(NamedTuple):
    """The part of a buffer that a shader is given."""

    buffer: Any
    offset: int
    size: int


Bound = Sequence[tuple[Any, Any, tuple[int, ...]]]
"""One call: each dispatch's pipeline, bind group and workgroups."""


def _whole_words(size: int) -> int:
    """Round a size up to at least one whole word. Buffers are copied and bound in words, and may not be empty."""
    return max(1, math.ceil(size / WORD_BYTES)) * WORD_BYTES


@contextmanager
def _raising(kind: type[Error]) -> Iterator[None]:
    """Turn wgpu's errors into errors of this kind."""
    try:
        yield
    except import_wgpu().GPUError as error:
        raise kind(str(error).strip()) from None


class Device:
    def __init__(
        self,
        adapter: Adapter | None = None,
        features: Iterable[str] | None = None,
        limits: Mapping[str, int] | None = None,
    ) -> None:
        """Open a device with the adapter's own limits, overridden by `limits`.

        By default it has f16 and subgroups if the adapter offers them.
        """
        self.adapter = adapter = adapter or choose_adapter()
        wanted = set(adapter.features & {"shader-f16", "subgroups"} if features is None else features)
        if lacking := sorted(wanted - adapter.features):
            raise DeviceError(f"{adapter.name} lacks the feature {lacking[0]}")
        self._blocks: dict[int, Region] = {}
        wanted |= adapter.features & {"timestamp-query"}
        with _raising(DeviceError):
            self._device = adapter.handle.request_device_sync(
                required_features=[WGPU_NAMES.get(name, name) for name in wanted], required_limits=dict(limits or {})
            )

    def allocate(self, size: int) -> Region:
        """Allocate a buffer, which starts as zeros."""
        size = _whole_words(size)
        with _raising(DeviceError):
            return Region(self._device.create_buffer(size=size, usage="STORAGE|COPY_SRC|COPY_DST"), 0, size)

    def upload(self, array: np.ndarray[Any, Any]) -> Region:
        region = self.allocate(array.nbytes)
        self.write(region, array)
        return region

    def write(self, region: Region, array: np.ndarray[Any, Any]) -> None:
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        if padding := _whole_words(data.size) - data.size:
            data = np.concatenate([data, np.zeros(padding, np.uint8)])
        with _raising(DeviceError):
            self._device.queue.write_buffer(region.buffer, region.offset, data)

    def fill(self, regions: Sequence[Region], byte: int) -> None:
        """Fill the regions with one byte, by copying a block on the device."""
        if byte not in self._blocks:
            self._blocks[byte] = self.upload(np.full(_BLOCK_BYTES, byte, np.uint8))
        with self._commands() as encoder:
            for buffer, offset, size in regions:
                for start in range(0, size, _BLOCK_BYTES):
                    length = min(_BLOCK_BYTES, size - start)
                    encoder.copy_buffer_to_buffer(self._blocks[byte].buffer, 0, buffer, offset + start, length)

    def read(self, region: Region) -> np.ndarray[Any, Any]:
        """Return the bytes of a region, after all submitted work has ended."""
        with _raising(DeviceError):
            return np.frombuffer(self._device.queue.read_buffer(*region), np.uint8)

    def reader(self, region: Region) -> Callable[[], np.ndarray[Any, Any]]:
        """Return a function that reads a region without allocating. Each result is valid only until the next call."""
        with _raising(DeviceError):
            staging = self._device.create_buffer(size=region.size, usage="COPY_DST|MAP_READ")

        def read() -> np.ndarray[Any, Any]:
            if staging.map_state == "mapped":
                staging.unmap()
            with self._commands() as encoder:
                encoder.copy_buffer_to_buffer(region.buffer, region.offset, staging, 0, region.size)
            staging.map_sync("READ")
            return np.frombuffer(staging.read_mapped(copy=False), np.uint8)

        return read

    @contextmanager
    def _commands(self) -> Iterator[Any]:
        with _raising(DeviceError):
            encoder = self._device.create_command_encoder()
            yield encoder
            self._device.queue.submit([encoder.finish()])

    def compile(self, stages: Sequence[Stage]) -> Compiled:
        with _raising(CompileError):
            return Compiled(self._device, stages)

    def submit(self, call: Bound) -> None:
        with self._commands() as encoder:
            _encode(encoder.begin_compute_pass(), [call])

    def time_us(self, calls: Sequence[Bound]) -> float:
        """Return the mean time of consecutive calls. They share one compute pass, so the host leaves no gaps."""
        queries, ticks, tick_ns = self._clock
        stamps = {"query_set": queries, "beginning_of_pass_write_index": 0, "end_of_pass_write_index": 1}
        with self._commands() as encoder:
            _encode(encoder.begin_compute_pass(timestamp_writes=stamps), calls)
            encoder.resolve_query_set(queries, 0, 2, ticks.buffer, 0)
        start, stop = map(int, self.read(ticks).view(np.uint64))
        if stop < start:
            raise DeviceError(f"the clock of {self.adapter.name} ran backwards")
        return max((stop - start) * tick_ns / len(calls), 1) / 1e3  # a time of 0 would be mistaken for a failure

    @functools.cached_property
    def _clock(self) -> tuple[Any, Region, float]:
        self.adapter.check_has_clock()
        # Timestamps count ticks, which are 1 ns only on some GPUs. Only wgpu's C library reports their length.
        from wgpu.backends.wgpu_native._ffi import lib

        tick_ns = float(lib.wgpuQueueGetTimestampPeriod(self._device.queue._internal))
        ticks = self._device.create_buffer(size=16, usage="QUERY_RESOLVE|COPY_SRC")
        return self._device.create_query_set(type="timestamp", count=2), Region(ticks, 0, 16), tick_ns


@functools.cache
def shared_device(adapter: Adapter) -> Device:
    return Device(adapter)


class Compiled:
    """The compute pipelines of a kernel's dispatches."""

    def __init__(self, device: Any, stages: Sequence[Stage]) -> None:
        modules = {code: device.create_shader_module(code=_for_wgpu(code)) for code in {x.code for x in stages}}
        self._device, self._stages = device, []
        for code, dispatch in stages:
            # An automatic layout would leave out a binding that the shader happens not to read.
            layout = device.create_bind_group_layout(entries=list(map(_layout_entry, dispatch.bindings)))
            pipeline = device.create_compute_pipeline(
                layout=device.create_pipeline_layout(bind_group_layouts=[layout]),
                compute={"module": modules[code], "entry_point": dispatch.entry},
            )
            self._stages.append((dispatch, layout, pipeline))

    def bound(self, regions: Sequence[Region]) -> Bound:
        def group(dispatch: Dispatch, layout: Any) -> Any:
            entries = [{"binding": b.slot, "resource": regions[b.buffer]._asdict()} for b in dispatch.bindings]
            return self._device.create_bind_group(layout=layout, entries=entries)

        with _raising(DeviceError):
            return [(pipeline, group(d, layout), d.workgroups) for d, layout, pipeline in self._stages]


def _for_wgpu(code: str | bytes) -> str | bytes:
    """Remove the line that enables subgroups, which browsers require and wgpu refuses."""
    return code.replace("enable subgroups;", "") if isinstance(code, str) else code


def _layout_entry(binding: Binding) -> dict[str, Any]:
    kind = "storage" if binding.is_written else "read-only-storage"
    return {"binding": binding.slot, "visibility": "COMPUTE", "buffer": {"type": kind}}


def _encode(compute_pass: Any, calls: Iterable[Bound]) -> None:
    for pipeline, group, workgroups in itertools.chain.from_iterable(calls):
        compute_pass.set_pipeline(pipeline)
        compute_pass.set_bind_group(0, group)
        compute_pass.dispatch_workgroups(*workgroups)
    compute_pass.end()
