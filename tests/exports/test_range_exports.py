"""Exports that take their sizes at run time, and choose a kernel for them."""

import ctypes
import math
import subprocess

import numpy as np
import pytest

import loopwright as lw
from loopwright.ir.algebra.dtypes import as_dtype, round_number
from loopwright.ir.pipeline.size_sources import sizes_in
from loopwright.measure.runtime.writes import written_inputs
from loopwright.support.errors import ExportError
from support import stand_in, torch_exports, triton_runs
from support.consumers import imported, need_module, need_program
from support.ranged_programs import PROGRAMS, hold_to_the_reference, in_two_parts, traced
from support.running import SEEDS, as_tuple
from support.tensors import as_array, as_tensor

NAMES = ["softmax", "scales", "numpy scales", "bfloat16 product", "causal attention", "sums", "halves", "slices"]
NAMES = [*PROGRAMS] if SEEDS > 50 else NAMES
machine, device, load = triton_runs.machine, torch_exports.device, torch_exports.load


def aligned(array):
    room = np.full(array.nbytes + 1024, 0xFF, np.uint8)
    view = room[-room.ctypes.data % 256 :][: array.nbytes].view(array.dtype).reshape(array.shape)
    view[...] = array
    return view


@pytest.mark.slow
@pytest.mark.parametrize("name", dict.fromkeys([*NAMES[:5], "update", *NAMES[8:]]))
def test_the_c_function_takes_its_sizes(name, tmp_path):
    schedule = in_two_parts(name)
    _, source, check, _ = lw.export(schedule, "cuda", tmp_path, name="ranged")
    library = ctypes.CDLL(path := stand_in.built(source.read_text(), tmp_path))
    library.ranged_workspace_bytes.restype = ctypes.c_uint64

    def call(arrays, sizes):
        sizes = list(map(ctypes.c_int64, sizes))
        workspace = aligned(np.zeros(library.ranged_workspace_bytes(*sizes), np.uint8))
        addresses = [ctypes.c_void_p(x.ctypes.data) for x in (*arrays, workspace)]
        return library.ranged(*addresses[:-1], *sizes, addresses[-1], None)

    def run(fixed, arrays):
        sizes = sizes_in(schedule.pipeline, [x.shape for x in arrays])
        inputs = list(map(aligned, arrays))
        outputs = [aligned(np.ones(x.shape, x.dtype.numpy)) for x in fixed.returned_specs]
        for outside in (2, 201):
            assert call([*inputs, *outputs], ({**sizes, "n": outside}[x] for x in schedule.pipeline.sizes)) == 1
        assert all((x == 1).all() for x in outputs)
        assert call([*inputs, *outputs], map(sizes.get, schedule.pipeline.sizes)) == 0
        return *outputs, *(inputs[n] for n in written_inputs(fixed))

    hold_to_the_reference(run, name, schedule.pipeline)
    result = stand_in.run_check(stand_in.compiled_check(check), path)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count("checking") == 2


@pytest.mark.parametrize("runs", [False, pytest.param(True, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", ["causal attention", "scales"])
def test_the_c_library_builds_with_no_warning_and_passes_its_self_check(name, runs, tmp_path):
    need_program("nvcc")
    lw.export(in_two_parts(name), "cuda", tmp_path, name="ranged")
    for arguments in (["-S", tmp_path, "-B", tmp_path / "build"], ["--build", tmp_path / "build"]):
        result = subprocess.run([need_program("cmake"), *arguments], capture_output=True, text=True)
        assert result.returncode == 0 and "warning" not in result.stdout + result.stderr, result.stdout + result.stderr
    if runs:
        assert subprocess.run([tmp_path / "build/ranged_check"], check=False).returncode == 0


@pytest.mark.slow
@pytest.mark.parametrize("name", dict.fromkeys([*NAMES[:1], *NAMES[2:], "update"]))
def test_the_torch_operator_reads_its_sizes(name, load, device):
    function = load(schedule := in_two_parts(name)).exported

    def run(fixed, arrays):
        results = function(*(tensors := [as_tensor(x, device) for x in arrays]))
        return tuple(map(as_array, [*as_tuple(results), *(tensors[n] for n in written_inputs(fixed))]))

    hold_to_the_reference(run, name, schedule.pipeline)


def test_the_torch_operator_refuses_other_sizes_and_compiles_once(load, device):
    import torch
    from torch._dynamo.testing import CompileCounter

    function = load(in_two_parts("halves")).exported
    for shape, message in (((201, 6), "n is from 3 to 200"), ((5, 7), r"shape \(5, 6\)"), ((5,), "must have shape")):
        with pytest.raises(ValueError, match=message):
            function(torch.ones(shape, device=device))
    compiled = torch.compile(lambda x: function(x) + 1, backend=(counter := CompileCounter()), dynamic=True)
    for shape in ((5, 6), (100, 8), (200, 300)):
        assert compiled(torch.full(shape, 2.0, device=device)).tolist() == [[5] * (shape[1] // 2)] * shape[0]
    assert counter.frame_count == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_the_triton_function_reads_its_sizes(name, machine):
    need_module("triton")
    path = machine.export(schedule := in_two_parts(name, rules="triton"))
    hold_to_the_reference(lambda _, arrays: machine.call(path, arrays), name, schedule.pipeline)
    assert len(triton_runs.ahead_of_time(path, schedule.at(**dict.fromkeys(schedule.pipeline.sizes, 70)).pipeline))


def test_the_triton_function_refuses_other_sizes(machine):
    need_module("triton")
    with pytest.raises(ValueError, match=r"must have shape \(n, m\), where m is from 3 to 150, but has \(4, 151\)"):
        machine.call(machine.export(in_two_parts("softmax", rules="triton")), [np.ones((4, 151), np.float32)])


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "float8_e4m3fn"])
def test_the_host_rounds_a_number_as_its_type_would(dtype, tmp_path):
    need_module("torch")
    rounded = imported(*lw.export(in_two_parts("scales"), "torch", tmp_path))._rounded
    info, overflow = as_dtype(dtype).limits, math.nan if "e4m3" in dtype else math.inf
    for value in (0.0, 1 / 3, -17.0, 19.0, 257.0, 1e-7, 3e-42, 464.0, 465.0, 65520.0, -1e39):
        found = rounded(value, info.nmant, info.minexp, float(info.max), overflow)
        np.testing.assert_equal(found, round_number(value, as_dtype(dtype)))


@pytest.mark.parametrize("to", ["halide", "kernel-tuner", "wgsl", "hlsl"])
def test_other_formats_name_the_way_out(to, tmp_path):
    with pytest.raises(ExportError, match=f"the {to} format has fixed shapes.*schedule.at"):
        lw.export(in_two_parts("softmax"), to, tmp_path)
    with pytest.raises(ExportError, match="has fixed shapes"):
        lw.tune(traced("softmax"), for_format=to, budget=0)
    assert not list(tmp_path.iterdir())
