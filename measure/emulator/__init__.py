"""The CPU emulator: emitted CUDA text, compiled by the host's C++ compiler against `cuda.h` and `runtime.cpp`."""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
import tempfile
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Final

import numpy as np

from loopwright.codegen.common.identifiers import identifier
from loopwright.codegen.cuda.helpers import INDEX_REPORT, INDEX_REPORT_DEFINITION
from loopwright.codegen.cuda.scalars import storage_type
from loopwright.codegen.kernel_ir import Interface
from loopwright.ir.algebra.polynomials import Spelling
from loopwright.ir.algebra.sizes import Symbolic
from loopwright.ir.plan.nodes import Memory, TensorMap
from loopwright.support.errors import BadIndexError, CompileError, EmulationError
from loopwright.support.file_cache import cached, digest

_FOLDER: Final = Path(__file__).parent
_FLAGS: Final = (
    "-std=c++17",
    "-Og",  # which compiles sooner than -O1, and runs as fast
    "-w",
    "-Wno-narrowing",
    "-fno-exceptions",
    "-U_FORTIFY_SOURCE",  # which forbids a jump to another stack
    "-fno-strict-aliasing",
    "-ffp-contract=off",
    f"-I{_FOLDER}",
)
_CHECKS: Final = ("-fsanitize=thread,bounds,alignment", "-fsanitize-undefined-trap-on-error")
DEFAULT_SECONDS: Final = 600.0


def host_compiler() -> list[str] | None:
    """Return the command in `CXX`, or else the first C++ compiler on the path."""
    commands = [shlex.split(os.environ["CXX"])] if os.environ.get("CXX") else [["c++"], ["g++"], ["clang++"]]
    return next((command for command in commands if shutil.which(command[0])), None)


def _linking() -> list[str]:
    """Return the linker's flags.

    They leave out the C++ library, which is not used and takes as long to link as a kernel takes to compile.
    """
    return ["-nodefaultlibs", "-lm", "-lc", "-lgcc", *(["-fuse-ld=gold"] if shutil.which("ld.gold") else [])]


class Emulator:
    """A program compiled for the CPU. A race, a stray access or a hang raises `EmulationError`."""

    def __init__(self, source: str, interface: Interface, written: Sequence[int] = ()) -> None:
        """`written` has the positions of the inputs that the program may write in place, as `written_inputs` gives."""
        self._interface, self._written = interface, written
        compiler = host_compiler()
        if compiler is None:
            raise CompileError("the emulator needs a C++ compiler: install g++ or clang++, or name one in CXX")
        self._compiler = compiler
        try:
            self._folder = Path(tempfile.mkdtemp(prefix="loopwright-"))
            weakref.finalize(self, shutil.rmtree, self._folder, ignore_errors=True)
            self._runner = self._build(source)
        except OSError as error:
            raise CompileError(f"the emulator cannot build in the temporary folder, TMPDIR: {error}") from None

    def _build(self, source: str) -> Path:
        runtime = _FOLDER / "runtime.cpp"
        sources = (path.read_bytes() for path in (runtime, *sorted(_FOLDER.glob("*.h"))))
        key = digest(*sources, os.uname().machine, *self._compiler)
        compiled = cached(
            "emulator", key, lambda: self._compile("runtime.o", *_FLAGS, "-O2", "-c", str(runtime)).read_bytes()
        )
        (self._folder / "runtime.o").write_bytes(compiled)
        if INDEX_REPORT_DEFINITION in source:
            source += f"static const auto lw_connected = {INDEX_REPORT}[0] = (unsigned long long)&lw_overrun_extent;\n"
        launcher = _Launcher(self._interface).text(self._written)
        (self._folder / "kernel.cpp").write_text(f'#include "cuda.h"\n{source}\n{launcher}')
        self._compile("kernel.o", *_FLAGS, *_CHECKS, "-c", "kernel.cpp")
        return self._compile("runner", "kernel.o", "runtime.o", *_linking())

    def _compile(self, product: str, *arguments: str) -> Path:
        command = [*self._compiler, *arguments, "-o", product]
        result = subprocess.run(command, cwd=self._folder, capture_output=True, text=True, check=False)
        if result.returncode:
            raise CompileError(f"{self._compiler[0]} refused the kernel:\n{result.stderr.strip()[:2000]}")
        return self._folder / product

    def run(
        self,
        inputs: Sequence[np.ndarray[Any, Any]],
        *,
        reverse: bool = False,
        seconds: float = DEFAULT_SECONDS,
        with_workspace: bool = False,
        allows_bad_indices: bool = False,
        values: Mapping[str, Any] | None = None,
    ) -> list[np.ndarray[Any, Any]]:
        """Return the outputs, then the written inputs, then the buffers of the workspace if `with_workspace` is set.

        All are flat. Each of `inputs` has the bytes of an input's storage, and is not changed.
        `reverse` runs blocks, warps and lanes from the last to the first. A bad index raises an error, unless
        `allows_bad_indices` is set: the results are then what a GPU would leave. `values` has any sizes and floats.
        """
        interface = self._interface.at(values) if values else self._interface
        buffers = interface.buffers
        passed = {f"LW_SCALAR{n}": float(x.value).hex() for n, x in enumerate(interface.scalars)}
        wanted = [*(n for n, buffer in enumerate(buffers) if buffer.memory is Memory.OUTPUT), *self._written]
        if with_workspace:
            wanted += [n for n, buffer in enumerate(buffers) if buffer.memory is Memory.WORKSPACE]
        command = [str(self._runner), "reverse" if reverse else "forward", *map(str, wanted)]
        data = b"".join(array.tobytes() for array in inputs)
        try:
            result = subprocess.run(
                command, input=data, capture_output=True, timeout=seconds, check=False, env=os.environ | passed
            )
        except subprocess.TimeoutExpired:
            raise EmulationError(f"hang: the kernel did not end within {seconds:g} s on the emulator") from None
        if result.returncode:
            raise EmulationError(
                result.stderr.decode().strip() or f"the emulator ended with status {result.returncode}"
            )
        if (extent := int(np.frombuffer(result.stdout[-8:], np.int64)[0])) and not allows_bad_indices:
            raise BadIndexError(f"an index is out of bounds for an axis of size {extent}")
        outputs, offset = [], 0
        for buffer in (buffers[n] for n in wanted):
            outputs.append(np.frombuffer(result.stdout, buffer.dtype.numpy, buffer.size, offset).copy())
            offset += buffer.bytes
        return outputs


class _Launcher:
    """Writes the C++ tables of launches and of buffers that `runtime.cpp` reads.

    Scalars come from the environment, so one program serves all sizes.
    """

    def __init__(self, interface: Interface) -> None:
        self._interface = interface
        names = [
            getattr(scalar.value, "name", None) if not scalar.dtype.is_float else None for scalar in interface.scalars
        ]
        self._spelling = Spelling(lambda name: f"(long long)lw_scalar({names.index(name)})", "/", "lw_least")

    def _number(self, number: int) -> str:
        return number.text(self._spelling) if isinstance(number, Symbolic) else str(number)

    def _encoding(self, described: TensorMap) -> str:
        size, buffer = described.dtype.bytes, self._interface.buffers.index(described.buffer)
        tiling = described.extents, described.box, described.strides, *(described.walk or ())
        lists = (f"{{{', '.join(map(self._number, numbers))}}}" for numbers in tiling)
        start = f"(char*)at[{buffer}] + ({self._number(described.offset * size)})"
        fields = f"{start}, {len(described.box)}, {size}, {int(described.rounds)}"
        return f"lw_encode<lw_tensor_map>({{{fields}, {', '.join(lists)}}})"

    def text(self, written: Sequence[int]) -> str:
        interface, calls, buffers = self._interface, [], []
        scalars = [f"lw_scalar({n})" for n in range(len(interface.scalars))]
        for call in interface.calls:
            pointers = (f"({storage_type(interface.buffers[n].dtype)}*)at[{n}]" for n in call.arguments)
            run = (
                f"[](void** at) {{ {call.name}({', '.join([*pointers, *map(self._encoding, call.maps), *scalars])}); }}"
            )
            sizes = call.blocks, call.threads, call.shared_bytes, call.cluster_blocks, int(call.overlaps)
            calls.append(f'{{{run}, "{call.name}", {", ".join(map(self._number, sizes))}}},')
        for n, (buffer, alignment) in enumerate(zip(interface.buffers, interface.alignments, strict=True)):
            is_input = buffer.memory is Memory.INPUT
            fields = f"{self._number(buffer.bytes)}, {alignment}, {int(is_input)}, {int(not is_input or n in written)}"
            buffers.append(f'{{"{buffer.memory} {identifier(buffer.label)}", {fields}}},')
        return "\n".join([
            "const lw_call lw_calls[] = {", *calls, "{}};", "const lw_buffer lw_buffers[] = {", *buffers, "{}};",
        ])  # fmt: skip
