"""Running CUDA exports on the CPU, against a stand-in for CUDA's runtime and driver."""

import ctypes
import functools
import importlib.metadata
import itertools
import re
import subprocess
from pathlib import Path

from loopwright.codegen.cuda.helpers import INDEX_REPORT
from loopwright.measure import emulator
from loopwright.support.file_cache import home

_FOLDER = Path(__file__).parent
_FLAGS = ("-std=c++17", "-w", "-fPIC", "-U_FORTIFY_SOURCE", "-fno-strict-aliasing", "-ffp-contract=off")
_KERNEL = re.compile(r"__global__ void(?: __cluster_dims__\((\d+).*?\))? __launch_bounds__.*\n(\w+)\(")
_numbers = itertools.count()


def _compile(product, *arguments):
    cuda_h = next(file for file in importlib.metadata.files("nvidia-cuda-runtime") if file.name == "cuda.h")
    folders = (_FOLDER, Path(emulator.__file__).parent.parent, cuda_h.locate().parent)
    command = [*emulator.host_compiler(), *_FLAGS, *(f"-I{folder}" for folder in folders), *arguments, "-o", product]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[:3000]
    return product


@functools.cache
def _library_path():
    home().mkdir(parents=True, exist_ok=True)
    return _compile(home() / "stand_in.so", "-O1", "-shared", "-Wl,-Bsymbolic-functions", _FOLDER / "library.cpp")


@functools.cache
def library():
    return ctypes.CDLL(_library_path())


def variable(name, kind=ctypes.c_int):
    return kind.in_dll(library(), f"stand_in_{name}")


def built(source, folder, namespace="lw"):
    """A shared library of a text with kernels in it. Loading it makes them known to the stand-in."""
    kernels = (f'lw_register<{namespace}::{name}>("{name}", {size or 1}),' for size, name in _KERNEL.findall(source))
    if INDEX_REPORT in source:
        kernels = [*kernels, f'stand_in_register({{{namespace}::{INDEX_REPORT}, "{INDEX_REPORT}"}}),']
    file = folder / f"emulated_{next(_numbers)}.cpp"
    file.write_text(f'#include "kernels.h"\n{source}\nstatic int lw_known[] = {{{"".join(kernels)} 0}};')
    # The emulator has its own hooks for the sanitizer's calls, so only the compiler is told of it.
    code = _compile(
        file.with_suffix(".o"), "-fsanitize=thread", "-fno-exceptions", "-fno-threadsafe-statics", "-c", file
    )
    return _compile(file.with_suffix(".so"), "-shared", "-Wl,-Bsymbolic", code, _library_path())


def compiled_check(source_file):
    return _compile(source_file.with_suffix(".o"), "-c", source_file)


def run_check(check, kernels):
    program = _compile(kernels.with_suffix(""), check, kernels, _library_path())
    return subprocess.run([program], capture_output=True, text=True, timeout=300)
