"""Finding NVRTC 13, and calling its C interface.

`cuda.bindings` takes whichever NVRTC the process has already loaded. Beside a PyTorch built for CUDA 12 that is
`libnvrtc.so.12`, which cannot compile our kernels. So the library is opened by its path and called through its handle.
"""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Final

from loopwright.support.errors import CompileError

MAJOR_RELEASE: Final = 13
_IN_WHEEL: Final = f"nvidia/cu{MAJOR_RELEASE}/lib/libnvrtc.so.{MAJOR_RELEASE}"
_GET_NVRTC: Final = f"pip install 'nvidia-cuda-nvrtc=={MAJOR_RELEASE}.*'"


class Nvrtc:
    """One loaded copy of the library."""

    def __init__(self, path: Path) -> None:
        for builtins in path.parent.glob("libnvrtc-builtins.so.*"):
            ctypes.CDLL(str(builtins))  # NVRTC asks for it by name alone, and a wheel's folder is on no search path
        self.path, self._library = path, ctypes.CDLL(str(path))
        self._library.nvrtcGetErrorString.restype = ctypes.c_char_p
        major, minor, count = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
        self._call("nvrtcVersion", ctypes.byref(major), ctypes.byref(minor))
        self.release = major.value, minor.value
        self._call("nvrtcGetNumSupportedArchs", ctypes.byref(count))
        self._call("nvrtcGetSupportedArchs", capabilities := (ctypes.c_int * count.value)())
        self.capabilities: list[int] = list(capabilities)

    def compile(self, source: str, options: Sequence[str], product: str) -> tuple[str, bytes]:
        """Return the log, and the `product`, which is "CUBIN" or "PTX"."""
        program = ctypes.c_void_p()
        self._call("nvrtcCreateProgram", ctypes.byref(program), source.encode(), b"kernel.cu", 0, None, None)
        try:
            arguments = (ctypes.c_char_p * len(options))(*map(str.encode, options))
            status = self._library.nvrtcCompileProgram(program, len(options), arguments)
            log = self._fetch(program, "ProgramLog").replace(b"\0", b"").decode(errors="replace")
            if status:
                raise CompileError(f"NVRTC refused the kernel ({self._name_of(status)}):\n{log.strip()}")
            return log, self._fetch(program, product)
        finally:
            self._library.nvrtcDestroyProgram(ctypes.byref(program))

    def _fetch(self, program: ctypes.c_void_p, name: str) -> bytes:
        size = ctypes.c_size_t()
        self._call(f"nvrtcGet{name}Size", program, ctypes.byref(size))
        self._call(f"nvrtcGet{name}", program, content := ctypes.create_string_buffer(size.value))
        return content.raw

    def _call(self, function: str, *arguments: object) -> None:
        if status := getattr(self._library, function)(*arguments):
            raise CompileError(f"{function} failed: {self._name_of(status)}")

    def _name_of(self, status: int) -> str:
        return str(self._library.nvrtcGetErrorString(status).decode())


@functools.cache
def load_nvrtc() -> Nvrtc:
    """Load the wheel's NVRTC, or with no wheel, that of a conda environment or a CUDA toolkit."""
    in_wheels = (path for folder in sys.path if (path := Path(folder, _IN_WHEEL).absolute()).is_file())
    try:
        nvrtc = Nvrtc(next(in_wheels, None) or _outside_wheels())
    except (ImportError, RuntimeError, OSError, AttributeError) as error:
        raise CompileError(f"NVRTC cannot be loaded ({error}); {_GET_NVRTC}") from None
    if nvrtc.release[0] != MAJOR_RELEASE:
        raise CompileError(
            f"NVRTC {MAJOR_RELEASE} is needed, but {nvrtc.path} is release {nvrtc.release[0]}; {_GET_NVRTC}"
        )
    return nvrtc


def _outside_wheels() -> Path:
    from cuda.pathfinder import load_nvidia_dynamic_lib

    return Path(load_nvidia_dynamic_lib("nvrtc").abs_path)
