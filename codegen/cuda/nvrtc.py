"""Compiling CUDA to machine code with NVRTC, which needs no GPU and no driver.

NVRTC is called directly because CuPy's own path flushes subnormals to zero.
"""

from __future__ import annotations

import functools
import re
import signal
from dataclasses import dataclass
from typing import Final

from loopwright.codegen.cuda.nvrtc_library import load_nvrtc
from loopwright.support.errors import CompileError
from loopwright.support.file_cache import cached, digest

_OPTIONS: Final = (
    "--std=c++17",
    "--ptxas-options=-v",
    "--diag-suppress=177,550",
    "--minimal",  # skips declarations that we never use, which saves 10 ms a kernel
    "--no-cache",  # on a hit in the driver's cache, the log would lack the registers
)


@dataclass(frozen=True)
class Compiled:
    cubin: bytes
    """The machine code. For a card that is newer than NVRTC it is PTX, which the driver compiles as it loads it."""
    log: str

    @property
    def registers(self) -> int:
        """The most registers that a thread of any of its kernels uses."""
        return max(map(int, re.findall(r"Used (\d+) registers", self.log)), default=0)

    @property
    def spill_bytes(self) -> int:
        """Local memory for each thread: spilled registers, and arrays that are indexed at run time."""
        return max(map(int, re.findall(r"(\d+) bytes stack frame", self.log)), default=0)


@functools.cache
def compiler_version() -> str:
    """Return NVRTC's version with its patch number, which it gives only in the head of its PTX."""
    found = re.search(rb"V(\d+\.\d+\.\d+)", _run("", ["--gpu-architecture=compute_80", "--no-cache"], "PTX")[1])
    return "nvrtc " + (found.group(1).decode() if found else ".".join(map(str, load_nvrtc().release)))


def _stand_in(architecture: str) -> str | None:
    """If NVRTC does not know an architecture, return the newest earlier one that it knows. Otherwise return None.

    Only in that case is PTX loaded. A driver refuses the PTX of a later release than its own, but a driver that knows a
    card which NVRTC does not is the later of the two. Machine code from any NVRTC 13 runs on any driver for CUDA 13.
    """
    wanted, known = int(re.sub(r"\D", "", architecture)), load_nvrtc().capabilities
    return None if wanted in known or wanted < min(known) else f"sm_{max(n for n in known if n < wanted)}"


def compile_cuda(source: str, architecture: str, *, reuse: bool = True) -> Compiled:
    """Compile `source`, or with `reuse`, take the result from the cache if it is there."""
    stand_in = _stand_in(architecture)
    product = "PTX" if stand_in else "CUBIN"
    options = [f"--gpu-architecture={stand_in or architecture}", *_OPTIONS]

    def make() -> bytes:
        log, cubin = _run(source, options, product)
        if notice := re.search(r".*\(C75\d\d\).*", log):  # it ignored `setmaxnreg`, or made `wgmma` wait
            raise CompileError(f"the assembler could not keep the kernel as it was planned: {notice.group()}")
        return log.encode() + b"\0" + cubin

    made = cached("cubins", digest(source, compiler_version(), product, *options), make) if reuse else make()
    log, _, cubin = made.partition(b"\0")
    return Compiled(cubin, log.decode())


def _run(source: str, options: list[str], product: str) -> tuple[str, bytes]:
    nvrtc = load_nvrtc()
    try:
        return nvrtc.compile(source, options, product)
    finally:
        _let_signals_end_waits()


@functools.cache
def _let_signals_end_waits() -> None:
    """Make SIGINT and SIGTERM interrupt system calls again.

    NVRTC's first compilation replaces their handlers, and restores them so that Ctrl-C would no longer end a wait.
    """
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.siginterrupt(number, True)
