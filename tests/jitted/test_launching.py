"""What reaches the driver. This file runs again as a script, in a process that has `recording_driver.c` for one."""

import ctypes
import os
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest

import loopwright as lw
from loopwright.jitted import launchers
from loopwright.jitted.options import Options
from loopwright.measure.binaries.binary import compile_schedule
from loopwright.measure.runtime.context import LEGACY_STREAM, Context
from loopwright.measure.runtime.launch import Launcher
from support.benches import toy_card
from support.consumers import need_program

GPU, CAPTURING_STREAM, BROKEN_STREAM = 1, 77, 66


def load(pipeline, stream=0, **pin):
    options = Options.of({"budget": 0, "pin": pin, "like": pin})
    return launchers.load(pipeline, options, SimpleNamespace(gpu=GPU, stream=lambda: stream))


def addresses_for(interface, stream):
    return [(stream << 32) + (number << 24) for number in range(len(interface.buffers))]


def expected_records(interface, stream):
    at = addresses_for(interface, stream)
    for call in interface.calls:
        maps = [at[interface.buffers.index(x.buffer)] + x.offset * x.dtype.bytes for x in call.maps]
        head = [GPU, stream, call.blocks, call.threads, call.shared_bytes, call.overlaps]
        yield [*head, *(at[number] for number in call.arguments), *maps]


def check_launches(loaded):
    """Launch from threads that have no context, and from this thread under another GPU's context and under its own."""
    driver, interface, streams = ctypes.CDLL("libcuda.so.1"), loaded.interface, range(100, 1100)
    counts = [len(call.arguments) + len(call.maps) for call in interface.calls]
    (ctypes.c_int * len(counts)).in_dll(driver, "parameter_counts")[:] = counts
    launches, records = ctypes.c_int.in_dll(driver, "launches"), (ctypes.c_uint64 * 16 * 4096).in_dll(driver, "records")
    launches.value = 0
    ctypes.memset(records, 0, ctypes.sizeof(records))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda stream: loaded.launch(addresses_for(interface, stream), stream), streams[2:]))
    for gpu, stream in enumerate(streams[:2]):
        with Context(gpu).current():
            loaded.launch(addresses_for(interface, stream), stream)
    expected = [row + [0] * (16 - len(row)) for stream in streams for row in expected_records(interface, stream)]
    assert sorted(map(list, records[: launches.value])) == sorted(expected)


def seen(name, kind=ctypes.c_int):
    return kind.in_dll(ctypes.CDLL("libcuda.so.1"), name)


def check_lifetimes(pipeline):
    binary, before = compile_schedule(lw.Space(pipeline, "h100").default.schedule).binary, seen("modules").value
    seen("launches").value = seen("parameter_counts").value = 0
    Launcher(binary, Context(GPU)).launch(addresses_for(binary.interface, 1), 0)
    assert seen("records", ctypes.c_uint64 * 2)[:] == [GPU, LEGACY_STREAM]
    assert seen("modules").value == before
    Launcher(binary, Context(GPU)).stay_loaded()
    assert seen("modules").value == before + 1

    Context(GPU).order(0, 5)
    assert [seen(name, ctypes.c_uint64).value for name in ("recorded_on", "made_to_wait")] == [LEGACY_STREAM, 5]
    owner, dropped = set(), threading.Event()
    weakref.finalize(owner, dropped.set)
    Context(GPU).keep_alive(owner, 5)
    del owner
    assert not dropped.wait(0.05)
    seen("has_ended").value = 1
    assert dropped.wait(10)
    assert seen("events").value == 0


def check_bad_indices(other):
    def rows(x, at):
        return x[at]

    load(lw.trace(lambda x, at: x[at] + 1, lw.spec(7), lw.spec(3, "int32")))
    load(lw.trace(rows, lw.spec(9), lw.spec(3, "int32")))
    address, tag = seen("index_report", ctypes.c_uint64 * 2)
    other.launch(addresses_for(other.interface, 1), 1)
    ctypes.c_uint64.from_address(address).value = tag | 9  # as the kernel would
    with pytest.raises(lw.Error, match="in an earlier call of rows, an index was out of bounds for an axis of size 9"):
        other.launch(addresses_for(other.interface, 1), 1)
    other.launch(addresses_for(other.interface, 1), 1)


def main():
    launchers.require_card = toy_card
    sys.setswitchinterval(1e-6)
    rows = lw.trace(lambda x: x.sum(axis=1), lw.spec((6, 4096)))
    with pytest.raises(lw.Error, match="while a CUDA graph is being captured; call it once before"):
        load(rows, CAPTURING_STREAM, **{"sum.split": 4})
    in_two = load(rows, **{"sum.split": 4})
    assert [call.overlaps for call in in_two.interface.calls] == [False, True]
    assert load(rows, CAPTURING_STREAM, **{"sum.split": 4}) is in_two
    check_launches(in_two)
    with pytest.raises(lw.Error, match="the launch failed: CUDA_ERROR_INVALID_VALUE"):
        in_two.launch(addresses_for(in_two.interface, 1), BROKEN_STREAM)

    square = lw.spec((2048, 2048), "bfloat16")
    product = load(lw.trace(lambda a, b: a[128:] @ b, square, square), **{"matmul.instruction": "wgmma"})
    (call,) = product.interface.calls
    assert any(described.offset for described in call.maps)
    assert call.shared_bytes > 48 * 1024
    check_launches(product)
    check_bad_indices(product)
    check_lifetimes(rows)


def test_each_launch_has_its_own_context_stream_addresses_and_maps(tmp_path):
    source = Path(__file__).with_name("recording_driver.c")
    compiler = need_program("cc", "gcc", "clang")
    subprocess.run([compiler, "-shared", "-fPIC", "-o", tmp_path / "libcuda.so.1", source, "-ldl"], check=True)
    paths = {"LD_LIBRARY_PATH": str(tmp_path), "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, __file__], env=os.environ | paths, check=True)


if __name__ == "__main__":
    main()
