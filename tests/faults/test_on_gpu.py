"""Faults that only a real card shows."""

from contextlib import closing

import pytest

import loopwright as lw
from loopwright.codegen.cuda.nvrtc import compile_cuda
from loopwright.measure.binaries.binary import Binary, compile_schedule
from loopwright.measure.outcome import Status
from loopwright.measure.runtime.device import require_card
from loopwright.measure.workers.bench_worker import BenchWorker, gpu_bench
from support.sabotage import PIPELINE, sabotaged

pytestmark = pytest.mark.gpu


def test_a_kernel_that_never_ends_costs_one_candidate():
    card = require_card()
    sources = [sabotaged(fault, card.target) for fault in ("none", "endless loop")]
    good, endless = (Binary(compile_cuda(source, card.target.architecture), interface) for source, interface in sources)
    with closing(BenchWorker(card)) as bench:
        assert bench.measure(PIPELINE, good, 1e9).status is Status.OK  # CuPy compiles the check, which takes long
        seconds, bench._seconds = bench._seconds, 2
        assert bench.measure(PIPELINE, endless, 1e9).status is Status.TIMEOUT
        bench._seconds = seconds
        assert bench.measure(PIPELINE, good, 1e9).status is Status.OK


def test_a_lack_of_memory_is_an_error_before_the_search_and_blames_no_kernel_during_it(monkeypatch):
    def crowded(pipeline):
        import cupy

        bench, pool = gpu_bench(pipeline), cupy.get_default_memory_pool()
        pool.set_limit(size=pool.total_bytes())
        bench._load = lambda binary: cupy.empty(1 << 30, "uint8")  # as for a kernel's workspace
        return bench

    pipeline = lw.trace(lambda x: x * 2, lw.spec(1 << 24))
    binary = compile_schedule(lw.Space(pipeline).default.schedule).binary
    with closing(BenchWorker(require_card(), crowded)) as bench:
        assert bench.measure(pipeline, binary, 1e9).status is Status.NOT_RUN
    monkeypatch.setenv("CUPY_GPU_MEMORY_LIMIT", str(16 << 20))
    with closing(BenchWorker(require_card())) as bench, pytest.raises(lw.Error, match="does not fit"):
        bench.measure(pipeline, binary, 1e9)


def test_arrays_on_the_gpu_are_not_emulated():
    import cupy

    with pytest.raises(lw.Error, match=r"'x' must be on the CPU to be emulated, but is a cupy\.ndarray"):
        lw.build(lw.Schedule(PIPELINE)).emulate(cupy.zeros((5, 150), "float32"))
