"""The format `torch`. With no GPU, its operator runs on CPU tensors against a stand-in for the driver."""

import ctypes
import importlib
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import loopwright as lw
from loopwright.exports.common.library_names import python_name
from loopwright.measure.runtime.writes import written_inputs
from support import stand_in, torch_exports
from support.consumers import AWKWARD_NAMES, need_module
from support.launch_cases import LAUNCH_CASES, awkwardly_named, through_the_tma
from support.random_pipelines import random_pipeline
from support.running import SEEDS, Machine, as_tuple
from support.tensors import as_array, laid_out
from support.torch_exports import module_of

need_module("torch")

ALONE = """
import sys

sys.modules.update(dict.fromkeys(["loopwright", "cupy", "cuda", "numpy"]))
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import product

with FakeTensorMode():
    a, b = (torch.empty(shape, dtype=torch.bfloat16, device="cuda") for shape in [(70, 88), (80, 56)])
    graph = make_fx(product.product)(a, b).graph
    result = product.product(a, b)
assert product.operator in [node.target for node in graph.nodes]
assert (result.shape, result.dtype, result.device.type) == ((67, 50), torch.bfloat16, "cuda")
sys.stdout.buffer.write(product._cubin())
"""


@pytest.fixture(scope="module")
def torch():
    return importlib.import_module("torch")


device, load = torch_exports.device, torch_exports.load


def row_sum(columns, factor=1):
    pipeline = lw.trace(lambda x: (x * factor).sum(axis=1), lw.spec((3, columns)))
    return lw.Space(pipeline, "h100", pin={"sum.vector": 4}).default.schedule


class Through(Machine):
    def __init__(self, device, function):
        self._device, self._function = device, function

    def run(self, kernel, *arrays):
        pipeline = kernel.schedule.pipeline
        tensors = [laid_out(*each, self._device) for each in zip(arrays, pipeline.inputs.values(), strict=True)]
        results = self._function(*tensors)
        assert isinstance(results, tuple) == pipeline.returns_tuple
        outputs = tuple(map(as_array, [*as_tuple(results), *(tensors[n] for n in written_inputs(pipeline))]))
        assert tuple(lw.spec(x.shape, x.dtype) for x in outputs) == tuple(pipeline.output_specs)
        return outputs


@pytest.mark.slow
def test_it_needs_only_pytorch_and_compiles_to_our_machine_code(tmp_path):
    schedule = LAUNCH_CASES["wgmma and TMA"]()
    lw.export(schedule, "torch", tmp_path, name="product")
    result = subprocess.run([sys.executable, "-c", ALONE], cwd=tmp_path, capture_output=True)
    assert result.returncode == 0, result.stderr.decode()
    assert result.stdout == lw.build(schedule).cubin


@pytest.mark.slow
@pytest.mark.parametrize("case", LAUNCH_CASES)
def test_the_operator_gives_the_reference(torch, device, load, case):
    schedule = LAUNCH_CASES[case]()
    Through(device, load(schedule).exported).check(schedule)


@pytest.mark.parametrize("seed", range(max(1, SEEDS // 25)))
def test_random_schedules_give_the_reference(torch, device, load, seed):
    schedule = lw.Space(random_pipeline(5000 + seed), "h100").sample(seed)
    Through(device, load(schedule).exported).check(schedule)


def test_awkward_names_are_harmless(torch, device, load):
    names = [*AWKWARD_NAMES, "lambda", "operator", "random", "torch", "len", "_run"]
    assert all(python_name(name).isidentifier() and python_name(name) != name for name in names if name != "main")
    module = load(schedule := awkwardly_named(), "'''\"\"\"")
    Through(device, getattr(module, module.__name__)).check(schedule)


def test_exports_of_one_name_live_together_and_compile(torch, device, load, tmp_path):
    x = torch.ones(3, 64, device=device)
    twice = load(row_sum(64, 2)).exported
    assert twice(x).tolist() == [128] * 3
    thrice, twice_again = load(row_sum(64, 3)).exported, module_of(row_sum(64, 2), tmp_path).exported
    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(lambda x: twice(x + 1) + thrice(x) + twice_again(x), fullgraph=True, backend=backend)
    assert compiled(x).tolist() == [256 + 192 + 128] * 3


def test_it_writes_in_place_by_pytorchs_rules_and_refuses_what_overlaps(torch, device, load):
    def append(cache, row):
        cache[2] = row[0] * 2

    half = lw.spec((4, 8), "float32", (16, 1))
    function = load(lw.Space(lw.trace(append, half, half), "h100").default.schedule).exported
    compiled = torch.compile(function, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
    for call in (function, compiled):
        both = torch.arange(80.0, device=device).view(5, 16)
        expected, version = both.clone(), both._version
        expected[2, :8] = expected[0, 8:] * 2
        assert call(both[:4, :8], both[:4, 8:]) is None
        assert both.equal(expected) and both._version > version
        torch.compiler.reset()  # which does not notice by itself that its inputs have come to overlap
        with pytest.raises((ValueError, RuntimeError), match="in_cache and in_row overlap"):
            call(both[:4, :8], both[1:, 4:12])
    with pytest.raises(ValueError, match=r"in_row must have strides \(16, 1\), but has strides \(8, 1\)"):
        function(both[:4, :8], both[:4, 8:].contiguous())
    with pytest.raises(RuntimeError, match="writes in place and has no gradient"):
        function(both[:4, :8], torch.ones_like(both, requires_grad=True)[:4, 8:])
    assert both.equal(expected)


def test_negative_strides_are_refused(tmp_path):
    with pytest.raises(lw.Error, match=r"'x' has strides \(-1,\), and no PyTorch tensor has a negative one"):
        module_of(lw.Schedule(lw.trace(lambda x: x + 1, lw.spec(3, strides=[-1])), "h100"), tmp_path)


def test_bad_arguments_are_named(torch, tmp_path):
    from torch._subclasses import FakeTensorMode

    function = module_of(row_sum(68), tmp_path).exported
    with pytest.raises(ValueError, match="in_x must be on a CUDA device, but is on cpu"):
        function(torch.ones(3, 68))
    with pytest.raises(TypeError, match="in_x must be a tensor"):
        function(None)
    with FakeTensorMode():
        for tensor, message in [
            (torch.empty(3, 69, device="cuda"), r"must have shape \(3, 68\), but has \(3, 69\)"),
            (torch.empty(3, 68, dtype=torch.half, device="cuda"), "must be torch.float32, but is torch.float16"),
            (torch.empty_strided((3, 68), (1, 3), device="cuda"), r"contiguous, but has strides \(1, 3\)"),
        ]:
            with pytest.raises(ValueError, match=message):
                function(tensor)
        pair = module_of(
            lw.Space(lw.trace(np.subtract, lw.spec(3), lw.spec(3))).default.schedule, tmp_path, "pair"
        ).pair
        with pytest.raises((ValueError, RuntimeError), match="cuda:1"):
            pair(torch.empty(3, device="cuda:0"), torch.empty(3, device="cuda:1"))


def test_a_wrong_card_a_misaligned_view_and_a_gradient_are_refused(torch, device, load, monkeypatch):
    function, x = load(row_sum(72)).exported, torch.ones(3 * 72 + 1, device=device)
    with pytest.raises(ValueError, match=r"aligned to 16 bytes.*4 bytes past"):
        function(x[1:].view(3, 72))
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match=r"capability 9.0 \(sm_90a\).* has 10.0"):
        patch.setattr(torch.cuda, "get_device_capability", lambda index: (10, 0))
        function(x[:-1].view(3, 72))
    with pytest.raises(RuntimeError, match="no autograd formula"):
        function(x[:-1].view(3, 72).requires_grad_()).sum().backward()


@pytest.mark.parametrize("device", ["cpu"])
def test_it_launches_on_the_current_stream_and_leaves_the_context(torch, device, load):
    pipeline = lw.trace(lambda x: x.sum(axis=1), lw.spec((2, 20000)))
    function = load(lw.Space(pipeline, "h100", pin={"sum.split": 4}).default.schedule).exported
    launches, overlaps, contexts = map(stand_in.variable, ("launches", "overlaps", "contexts"))
    launches.value = overlaps.value = 0
    assert function(torch.ones(2, 20000)).tolist() == [20000] * 2
    assert (launches.value, overlaps.value, contexts.value) == (2, 1, 0)
    assert stand_in.variable("stream", ctypes.c_void_p).value == 1 << 40


@pytest.mark.gpu
def test_a_graph_captures_its_first_call_and_any_thread_may_call_it(torch, tmp_path):
    pipeline = lw.trace(lambda a, b: a @ b, lw.spec((67, 75), "bf16"), lw.spec((75, 53), "bf16"))
    pin = {"matmul.instruction": "wgmma", "matmul.pack0": True, "matmul.pack1": True}
    module = module_of(lw.Space(pipeline, "h100", pin=pin).default.schedule, tmp_path)
    a, b = (torch.zeros(spec.shape, dtype=torch.bfloat16, device="cuda") for spec in pipeline.inputs.values())
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = module.exported(a, b)
    for tensor in (a, b):
        tensor.copy_(torch.randint(-1, 2, tensor.shape))
    graph.replay()
    expected = a.cpu().float() @ b.cpu().float()
    assert result.cpu().float().equal(expected)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(module.exported, a, b).result().cpu().float().equal(expected)
    torch.library.opcheck(module.operator, (a, b), test_utils=["test_schema", "test_faketensor"])


def test_a_small_tensor_map_is_corrected_on_blackwell(tmp_path, monkeypatch):
    module = module_of(through_the_tma("rtx5090"), tmp_path)
    module._driver = stand_in.library
    monkeypatch.setattr(stand_in.variable("capability"), "value", 120)
    monkeypatch.setattr(stand_in.variable("contexts"), "value", 1)
    ((_, *tiling, is_small),) = module._launches()[1][0]["maps"]
    corrected, faulty = (module._tensor_map(4096, *tiling, flag).raw for flag in (is_small, False))
    assert int.from_bytes(corrected, "little") ^ int.from_bytes(faulty, "little") == 1 << 85


def test_a_bad_index_reads_a_nan_and_the_next_call_raises(torch, device, load):
    pipeline = lw.trace(lambda x, at: x[at], lw.spec(5), lw.spec(3, "int64"))
    gather = load(lw.Space(pipeline, "h100").default.schedule).exported
    x, right, bad = (torch.tensor(values, device=device) for values in ([1.0, 2, 3, 4, 5], [4, -5, 1], [4, 5, 1]))
    assert gather(x, bad).isnan().tolist() == [False, True, False]
    with pytest.raises(IndexError, match="earlier call of exported, an index was out of bounds for an axis of size 5"):
        gather(x, right)
    assert gather(x, right).tolist() == gather(x, right).tolist() == [5, 1, 2]
