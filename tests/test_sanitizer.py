"""NVIDIA's compute-sanitizer finds nothing in schedules from every rule."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.contraction_cases import CONTRACTIONS
from support.fused_cases import CASES
from support.fused_samples import pipelines
from support.product_cases import PRODUCTS

SCRIPT = """
import sys, cupy, numpy as np, loopwright as lw
from loopwright.measure.runtime.bad_indices import REPORTS
from support.fused_cases import CASES
from support.product_cases import PRODUCTS

cupy.cuda.set_allocator(None)  # with no pool, each array is an allocation of its own, whose ends the sanitizer knows
seed = int(sys.argv[1])
for case in (CASES | PRODUCTS).values():
    space = case.space(None)
    specs = space.pipeline.inputs.values()
    # An index far out of range, which must touch nothing outside its array.
    inputs = [np.full(spec.shape, 1 if spec.dtype.is_float else 10**9, spec.dtype.numpy) for spec in specs]
    kernel = lw.build(space.sample(seed) if seed else space.default.schedule)
    kernel(*(cupy.ndarray(x.shape, x.dtype, cupy.asarray(x.view(np.uint8)).data) for x in inputs))
    cupy.cuda.Device().synchronize()
    if REPORTS.word.value:
        REPORTS.error()  # which clears the report, so that the next kernel runs
    print("ran")
"""


SAMPLES_SCRIPT = """
import sys, cupy, numpy as np, loopwright as lw
from support.{module} import schedules

cupy.cuda.set_allocator(None)
for schedule in schedules(int(sys.argv[1])):
    specs = schedule.pipeline.inputs.values()
    inputs = [np.full(spec.shape, 1 if spec.dtype.is_float else {integer}, spec.dtype.numpy) for spec in specs]
    lw.build(schedule)(*(cupy.ndarray(x.shape, x.dtype, cupy.asarray(x.view(np.uint8)).data) for x in inputs))
    cupy.cuda.Device().synchronize()
    print("ran")
"""
FUSED_DRAWS = 2
pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer, from the CUDA toolkit"),
    pytest.mark.parametrize("tool", ["memcheck", "racecheck"]),
]


def clean_runs(tool, script, argument):
    """Run a script under the sanitizer, which must find nothing, and return how many kernels it ran."""
    options = ["--tool", tool, "--error-exitcode", "1", *["--report-api-errors", "no"] * (tool == "memcheck")]
    command = ["compute-sanitizer", *options, sys.executable, "-c", script, str(argument)]
    path = os.pathsep.join([str(Path(__file__).parent), os.environ.get("PYTHONPATH", "")])
    result = subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True, check=False)
    if "Device not supported" in result.stdout:
        pytest.skip("compute-sanitizer cannot attach to this GPU, as in some sandboxes")
    assert result.returncode == 0, (result.stdout.replace("ran\n", "") + result.stderr)[:3000]
    assert "SUMMARY: 0 " in result.stdout
    return result.stdout.count("ran\n")


@pytest.mark.parametrize("seed", range(3))
def test_the_sanitizer_is_clean(tool, seed):
    assert clean_runs(tool, SCRIPT, seed) == len(CASES | PRODUCTS)


def test_the_sanitizer_is_clean_on_products_that_are_never_stored(tool):
    script = SAMPLES_SCRIPT.format(module="fused_samples", integer=333)
    assert clean_runs(tool, script, FUSED_DRAWS) == len(pipelines()) * (1 + FUSED_DRAWS)


def test_the_sanitizer_is_clean_on_windows_conversions_and_gathers(tool):
    script = SAMPLES_SCRIPT.format(module="contraction_cases", integer=2)
    assert clean_runs(tool, script, 0) == len(CONTRACTIONS)
