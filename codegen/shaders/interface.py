"""Printed shaders, and what to allocate and dispatch for them: plain data, which runners and exports read."""

from __future__ import annotations

import builtins
from dataclasses import dataclass

from loopwright.ir.hardware.target import VECTOR_BYTES
from loopwright.ir.plan.nodes import Memory
from loopwright.support.integers import round_up


def whole_vectors(size: int) -> int:
    """Return the bytes that a shader needs for an array of `size` bytes. No binding may be empty."""
    return round_up(max(1, size), VECTOR_BYTES)


@dataclass(frozen=True)
class ShaderBuffer:
    """A buffer that holds the bytes of a contiguous NumPy array: two float16 to a word, say, or four bools."""

    memory: Memory
    """An input, an output, workspace or a table. Only inputs and tables need filling."""
    bytes: int
    """The size to allocate and bind. It is a whole number of vectors, and never 0. The padding may hold anything."""
    contents: builtins.bytes | None = None
    """A table's data, padded to the buffer's size."""


@dataclass(frozen=True)
class Binding:
    slot: int
    """`@group(0) @binding(slot)` in WGSL. In HLSL, a raw buffer in register `u<slot>` if written, or `t<slot>`."""
    buffer: int
    """A position in `Shaders.buffers`."""
    is_written: bool


@dataclass(frozen=True)
class Dispatch:
    entry: str
    workgroups: tuple[int, int, int]
    threads: int
    workgroup_bytes: int
    bindings: tuple[Binding, ...]
    loop_turns: int = 0
    """The most iterations that one thread runs in all its loops, not counting the short ones in scalar functions."""


@dataclass(frozen=True)
class Shaders:
    source: str
    buffers: tuple[ShaderBuffer, ...]
    """The inputs, then the outputs, then the workspace, then the tables."""
    dispatches: tuple[Dispatch, ...]
    """The dispatches, in the order in which they must run."""
    features: tuple[str, ...] = ()
    """The features that it needs, of WebGPU's "subgroups" and "shader-f16". The source has an `enable` line for each.
    """
    subgroup_lanes: int = 0
    """With "subgroups", the results are right only where the adapter's `subgroupMinSize` is at least this."""
