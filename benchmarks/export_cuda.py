"""The `cuda` and `torch` exports of tuned schedules, timed in turns with Loopwright's own kernel of each.

    python benchmarks/export_cuda.py --out benchmarks/results/export_cuda.md

The schedules are the winners recorded in benchmarks/results. Needs a Hopper GPU, PyTorch, nvcc and CMake.
"""

from __future__ import annotations

import argparse
import ctypes
import datetime
import importlib
import itertools
import json
import re
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from run import BATCH_US, ROUNDS
from table import captioned

import loopwright as lw
from loopwright.codegen.cuda.nvrtc import compiler_version
from loopwright.measure.runtime.device import require_card
from loopwright.measure.timing.turns import rotations

CASES = ("row_sum", "softmax_f32", "bf16_4096")


def winner(name: str) -> lw.Schedule:
    report = json.loads((Path(__file__).parent / "results" / "yardstick.json").read_text())
    return lw.Schedule.from_json(json.dumps(report["cases"][name]["schedule"]))


def output_of(*command: object) -> str:
    return subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, text=True, check=True).stdout


def build(name: str, folder: Path) -> None:
    """Export both formats, build one through its CMake file, and pass its self-check."""
    for to in ("cuda", "torch"):
        lw.export(winner(name), to, folder, name=name)
    output_of("cmake", "-S", folder, "-B", folder / "build", "-DBUILD_SHARED_LIBS=ON", "-DCMAKE_BUILD_TYPE=Release")
    output_of("cmake", "--build", folder / "build")
    print(f"{name}: {output_of(folder / 'build' / f'{name}_check')}", end="", flush=True)


def through_c(name: str, folder: Path, pipeline: lw.Pipeline):
    """Return a function that calls the exported C library. Like its rivals, it allocates from PyTorch at each call."""
    import torch

    function, (spec,) = ctypes.CDLL(folder / "build" / f"lib{name}_cuda.so")[name], pipeline.output_specs
    workspace_bytes = int(re.search(r"WORKSPACE_BYTES (\d+)", (folder / f"{name}.h").read_text())[1])

    def call(*inputs):
        output = inputs[0].new_empty(spec.shape, dtype=getattr(torch, spec.dtype.name))
        arrays = [*inputs, output, output.new_empty(workspace_bytes, dtype=torch.uint8)]
        addresses = [*(array.data_ptr() for array in arrays), torch.cuda.current_stream().cuda_stream]
        if status := function(*map(ctypes.c_void_p, addresses)):
            raise RuntimeError(f"{name} returned the error {status}")
        return output

    return call


def race(name: str, folder: Path) -> list[str]:
    import peers

    from loopwright.measure.timing.timer import time_in_turns

    sys.path.append(str(folder))
    kernel = lw.build(schedule := winner(name))
    rivals = [kernel, through_c(name, folder, schedule.pipeline), importlib.import_module(name).operator]
    read = sum(spec.bytes for spec in schedule.pipeline.inputs.values())
    input_sets = [peers.draw(name) for _ in range(rotations(read, schedule.target.l2_bytes))]
    # The self-check has compared the C function with NumPy, so the other two are right if they give the same bits.
    ours, *exported = (rival(*input_sets[0]) for rival in rivals)
    if not all(map(ours.equal, exported)):
        raise RuntimeError(f"an export of {name} does not give the bits of the tuned kernel")
    turns = itertools.cycle(input_sets)
    samples = time_in_turns([lambda rival=rival: rival(*next(turns)) for rival in rivals], 2 * ROUNDS, BATCH_US)
    own, *others = map(statistics.median, samples)
    return [name, f"{own:.1f}", *(cell for us in others for cell in (f"{us:.1f}", f"**{us / own:.3f}**"))]


def markdown(builds: Path) -> str:
    import torch

    card, nvcc = require_card(), re.search(r"V(\d+\.\d+\.\d+)", output_of("nvcc", "--version"))[1]
    caption = (
        f"{card.name}, driver {card.driver}, {compiler_version()}, nvcc {nvcc}, PyTorch {torch.__version__}, "
        f"{datetime.date.today()}. Median microseconds. All three give the same bits."
    )
    head = ["case", "tuned kernel", "`cuda`, built by nvcc", "over the tuned", "`torch` operator", "over the tuned"]
    return captioned(caption, [head, *(race(name, builds / name) for name in CASES)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, help="write the table to this file too")
    stages = parser.add_mutually_exclusive_group()
    stages.add_argument("--build", type=Path, help="only export, build and check, in this folder")
    stages.add_argument("--built", type=Path, help="only time what --build left in this folder")
    arguments = parser.parse_args()
    require_card()
    with tempfile.TemporaryDirectory() as scratch:
        builds = (arguments.build or arguments.built or Path(scratch)).resolve()
        if not arguments.built:
            with ProcessPoolExecutor(len(CASES)) as pool:
                list(pool.map(build, CASES, (builds / name for name in CASES)))
        if not arguments.build:
            print(table := markdown(builds))
            if arguments.out:
                arguments.out.write_text(table)


if __name__ == "__main__":
    main()
