"""NVIDIA's compute-sanitizer finds nothing in schedules from every rule."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = """
import cupy, numpy as np, loopwright as lw
from support.fused_cases import CASES, Case

for case in [*CASES.values(), Case(lambda a, b: abs(a @ b), "70x100 100x45", {}, "")]:
    space = case.space(None)
    for schedule in (space.default.schedule, space.sample(0), space.sample(1)):
        specs = space.pipeline.inputs.values()
        # An index far out of range, which a gather must clamp.
        inputs = [np.full(spec.shape, 1 if spec.dtype.is_float else 10**9, spec.dtype.numpy) for spec in specs]
        lw.build(schedule)(*map(cupy.asarray, inputs))
        cupy.cuda.Device().synchronize()
        print("ran")
"""


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer, from the CUDA toolkit")
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_the_sanitizer_is_clean(tool):
    # With no pool, each array is an allocation of its own, whose ends the sanitizer knows.
    script = "import cupy; cupy.cuda.set_allocator(None)" + SCRIPT
    command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", sys.executable, "-c", script]
    path = os.pathsep.join([str(Path(__file__).parent), os.environ.get("PYTHONPATH", "")])
    result = subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True, check=False)
    assert result.returncode == 0, (result.stdout.replace("ran\n", "") + result.stderr)[:3000]
    assert result.stdout.count("ran\n") >= 75
    assert "SUMMARY: 0 " in result.stdout
