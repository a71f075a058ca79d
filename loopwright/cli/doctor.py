"""`loopwright doctor`."""

from __future__ import annotations

import platform
from collections.abc import Callable
from contextlib import closing

from loopwright.cli.output import JsonFlag, print_json, print_table
from loopwright.support.errors import CompileError, DeviceError, Error
from loopwright.support.version import VERSION


def doctor(as_json: JsonFlag = False) -> None:
    """Say what this machine has, what it lacks, and what each part is needed for."""
    checks: dict[str, tuple[Callable[[], str], str]] = {
        "loopwright": (lambda: f"{VERSION} on Python {platform.python_version()}", "everything"),
        "nvrtc": (_nvrtc, "compiling kernels"),
        "emulator": (_emulator, "kernel.emulate, and the tests"),
        "gpu": (_gpu, "running and measuring; without one, times are predicted"),
        "cupy": (_cupy, "launching kernels"),
        "wgpu": (_wgpu, "measuring shaders; LOOPWRIGHT_ADAPTER takes a number or a name"),
        "store": (_store, "keeping measurements"),
        "dask": (_dask, "--scheduler"),
    }
    report = {}
    for name, (check, purpose) in checks.items():
        try:
            report[name] = {"ok": True, "detail": check(), "needed_for": purpose}
        except Error as error:
            report[name] = {"ok": False, "detail": str(error), "needed_for": purpose}
    if as_json:
        print_json(report)
    else:
        rows = ([name, "ok" if r["ok"] else "missing", r["detail"], r["needed_for"]] for name, r in report.items())
        print_table("this machine", ["part", "state", "detail", "needed for"], rows)


def _nvrtc() -> str:
    """Compile a kernel, bypassing the cache: a library that loads may still be unable to compile."""
    from loopwright import Schedule, spec, trace
    from loopwright.codegen.cuda.nvrtc import compile_cuda, compiler_version
    from loopwright.codegen.cuda.nvrtc_library import load_nvrtc
    from loopwright.measure.binaries.binary import emit
    from loopwright.measure.runtime.device import resolve_target

    path, target = load_nvrtc().path, resolve_target(None)
    try:
        compile_cuda(emit(Schedule(trace(lambda x: x.sum(), spec(3)), target))[0], target.architecture, reuse=False)
    except CompileError as error:
        raise CompileError(f"{path} cannot compile for {target.architecture}: {error}") from None
    return f"{compiler_version()} at {path}, compiles for {target.architecture}"


def _emulator() -> str:
    import numpy as np

    from loopwright import Schedule, build, trace
    from loopwright.measure.emulator import host_compiler

    ones = np.ones(3, np.float32)
    if build(Schedule(trace(lambda x: x.sum(), ones))).emulate(ones) != 3:
        raise CompileError("the C++ compiler built a kernel that cannot add")
    return "compiles with " + " ".join(host_compiler() or ())


def _gpu() -> str:
    from loopwright.measure.runtime.device import local_cards

    return "; ".join(
        f"{c.name}, {c.target.architecture}, {c.memory_bytes >> 30} GiB, driver {c.driver}" for c in local_cards()
    )


def _cupy() -> str:
    from loopwright.measure.runtime.cupy_cache import give_cupy_a_cache

    give_cupy_a_cache()
    try:
        import cupy
    except (ImportError, OSError) as error:
        raise DeviceError(f"CuPy cannot be imported ({error}); pip install cupy-cuda13x") from None
    return str(cupy.__version__)


def _wgpu() -> str:
    from loopwright.measure.webgpu.adapters import choose_adapter, import_wgpu, require_adapters

    chosen = choose_adapter()
    listed = [
        f"{n}: {each.name}" + (" (chosen)" if each is chosen else "") for n, each in enumerate(require_adapters())
    ]
    return "; ".join([import_wgpu().__version__, *listed])


def _dask() -> str:
    from loopwright.measure.workers.dask_cluster import import_dask

    return str(import_dask().__version__)


def _store() -> str:
    from loopwright.datasets.records.store import Store

    with closing(Store()) as store:
        return str(store.path)
