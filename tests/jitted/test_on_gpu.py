"""What only a GPU shows: tuning, streams, graphs, CuPy and the TMA."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import loopwright as lw
from support.running import normal

pytestmark = pytest.mark.gpu

X = np.rint(normal(6, 4096) * 3)
SUMS = X.sum(axis=1)


def pinned(function, pin):
    """Jit a function with pinned decisions and no search."""
    return lw.jit(function, budget=0, pin=pin, like={"none": 0})


@pytest.fixture
def row_sum():
    """A jitted row sum of two launches, with a workspace between them."""
    return pinned(lambda x: x.sum(axis=1), {"sum.split": 4, "sum.vector": 4})


@pytest.fixture
def product():
    return pinned(lambda a, b: a[128:] @ b, {"matmul.instruction": "wgmma"})


def test_cupy_alone_tunes_once_for_all_processes(tmp_path):
    script = """if True:
        import sys, cupy, loopwright as lw
        trials = []
        total = lw.jit(lambda x: x.sum(axis=1), budget=3, resize_budget=0, progress=trials.append)
        for rows in (64, 64, 65):
            x = cupy.ones((rows, 999), "float32")
            assert total(x).tolist() == [999] * rows and x.get().min() == x.get().max() == 1
        assert "torch" not in sys.modules
        print([trial.measured for trial in trials])
    """
    runs = [subprocess.run([sys.executable, "-c", script], stdout=subprocess.PIPE, check=True) for _ in range(2)]
    assert [run.stdout.strip() for run in runs] == [b"[True, True, True, False]", b"[]"]


def test_cupy_views_streams_and_graphs_give_the_right_sums(row_sum):
    import cupy

    from loopwright.measure.timing.helper_kernels import spin

    x = cupy.asarray(X)
    misaligned = cupy.asarray(np.concatenate([[0], X.ravel()], dtype=np.float32))[1:].reshape(X.shape)
    for view in (x, cupy.asfortranarray(x), x[::-1], cupy.broadcast_to(x[0], X.shape), misaligned):
        assert row_sum(view).tolist() == view.get().sum(axis=1).tolist()
    doubled = cupy.asarray(2 * X)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        spin(50_000)
        x.data.copy_from_device_async(doubled.data, x.nbytes, stream)
        assert row_sum(x).tolist() == (2 * SUMS).tolist()
        stream.begin_capture()
        result = row_sum(x)
        graph = stream.end_capture()
        x.set(-X)
        graph.launch()
        assert result.tolist() == (-SUMS).tolist()


def test_narrow_empty_and_scalar_cupy_arrays_go_in_and_out():
    import cupy

    narrow = pinned(lambda x: (x.astype("float8_e4m3fn"), x.astype("bfloat16"), x.sum(), x[:0].sum(axis=1)), {})
    widen = pinned(lambda a, b, total, empty: a.astype("float32") + b.astype("float32") + total + empty.sum(), {})
    x = X[:, :6].clip(-8, 8)
    eights, halves, total, empty = narrow(cupy.asarray(x))
    assert (total.shape, empty.shape) == ((), (0,))
    assert widen(eights.T, halves.T, total, empty).tolist() == (2 * x.T + x.sum()).tolist()


def test_it_runs_on_pytorchs_current_stream(torch, row_sum):
    x = torch.from_numpy(X).cuda()
    for number, function in enumerate((row_sum, row_sum.operator(x)), 1):
        function(x)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(50_000_000)
            assert function(x.mul_(2)).tolist() == (2**number * SUMS).tolist()


def test_threads_on_streams_of_their_own_share_nothing(torch, row_sum):
    inputs = [torch.from_numpy(X * n).cuda() for n in range(4)]
    torch.cuda.synchronize()

    def work(x):
        first = row_sum(x)  # with no context current yet
        with torch.cuda.stream(torch.cuda.Stream()):
            results = [row_sum(x) for _ in range(200)]
        torch.cuda.synchronize()
        return torch.stack([first, *results]).unique(dim=0).tolist()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, inputs)) == [[(SUMS * n).tolist()] for n in range(4)]


def test_tensor_maps_follow_their_tensors_and_stay_in_a_graph(torch, product):
    pairs = [torch.randint(-1, 2, (2, 256, 256), device="cuda").bfloat16() for _ in range(4)]
    assert "lw_tensor_map" in product.kernel(*pairs[0]).source
    results = [product(*pair) for pair in pairs]
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = product(*pairs[0])
    pairs[0].copy_(pairs[1])
    results[0] = product(*pairs[2])
    graph.replay()
    for result, number in zip([*results, captured], (2, 1, 2, 3, 1), strict=True):
        assert result.equal(pairs[number][0, 128:] @ pairs[number][1])


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_graph_holds_copies_workspaces_and_both_launches(torch, row_sum):
    x = torch.zeros(X.T.shape, device="cuda").T
    with pytest.raises(lw.Error, match="call it once before the capture"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        row_sum(x[:5])
    row_sum(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = row_sum(x), row_sum.operator(x)(x)
    for factor in (1, 2):
        x.copy_(torch.from_numpy(X * factor))
        graph.replay()
        assert [result.tolist() for result in results] == [(SUMS * factor).tolist()] * 2


def test_reduce_overhead_replays_forward_and_backward(torch, row_sum):
    row_sum.backward(lambda gradient, x: np.broadcast_to(gradient[:, None], x.shape), like={"none": 0})
    compiled = torch.compile(lambda x: row_sum(x).square(), mode="reduce-overhead", fullgraph=True)
    for factor in range(1, 5):
        x = torch.from_numpy(X * factor).cuda().requires_grad_()
        result = compiled(x)
        assert result.tolist() == ((SUMS * factor) ** 2).tolist()
        result.sum().backward()
        assert x.grad[:, -1].tolist() == (2 * SUMS * factor).tolist()
    from torch._inductor.cudagraph_trees import get_manager

    assert get_manager(0).new_graph_id().id >= 2, "no CUDA graph was recorded"


def test_a_backward_is_tuned_from_autograds_own_thread(torch):
    trials = []
    square = pinned(lambda x: x * x, {})
    square.backward(lambda gradient, x: 2 * x * gradient, budget=2, progress=trials.append)
    x = torch.from_numpy(X).cuda().requires_grad_()
    square(x).sum().backward()
    assert x.grad.tolist() == (2 * X).tolist()
    assert [trial.measured for trial in trials] == [True, True]
