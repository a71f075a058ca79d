"""Tune for Triton, export, and time the exported module in turns with PyTorch and with Loopwright's own kernel.

    python benchmarks/export_triton.py --out benchmarks/results/export_triton.md

Needs a GPU, PyTorch and Triton. The search times Loopwright's CUDA of each schedule, and never Triton's code.
"""

from __future__ import annotations

import argparse
import datetime
import importlib
import itertools
import os
import statistics
import sys
import tempfile
from pathlib import Path

from cases import CASES, pipeline_of
from run import BATCH_US, ROUNDS, relative_error
from table import PEERS, captioned

import loopwright as lw
from loopwright.measure.runtime.device import require_card
from loopwright.measure.timing.turns import rotations
from loopwright.measure.workers.processes import keeping_workers

DEFAULT_CASES = ["row_sum", "softmax_f32", "bf16_4096"]
BUDGET = 12
LARGEST_ERROR = {"float32": 1e-5, "float16": 2e-3, "bfloat16": 1e-2}
"""The largest error relative to the float64 reference, by the type of the first output."""
TITLES = {
    "triton": "exported to Triton", "loopwright": "Loopwright's kernel", "eager": PEERS["eager"],
    "compile": PEERS["compile"],
}  # fmt: skip


def exported(schedule: lw.Schedule, name: str, folder: str):
    (path,) = lw.export(schedule, "triton", folder, name=name)
    sys.path.append(folder)
    return getattr(importlib.import_module(path.stem), name)


def race(name: str, result: lw.Result, folder: str) -> dict[str, float]:
    import cupy
    import peers
    import torch

    from loopwright.measure.timing.timer import time_in_turns

    pipeline, inputs = result.schedule.pipeline, peers.draw(name)
    read = sum(spec.bytes for spec in pipeline.inputs.values())
    input_sets = [inputs, *(peers.draw(name) for _ in range(rotations(read, result.schedule.target.l2_bytes) - 1))]
    wide = pipeline.reference(*(cupy.from_dlpack(x.double() if x.is_floating_point() else x) for x in inputs))
    reference = tuple(map(torch.from_dlpack, wide)) if isinstance(wide, tuple) else torch.from_dlpack(wide)
    rivals = {"triton": exported(result.schedule, name, folder), "loopwright": result.kernel}
    rivals |= {label: peer for label, peer in peers.variants(name, inputs).items() if label in TITLES}
    for label, rival in rivals.items():
        error = relative_error(rival(*inputs), reference)
        if not error <= LARGEST_ERROR.get(pipeline.output_specs[0].dtype.name, 0):
            sys.exit(f"{name}: {TITLES[label]} is wrong, with a relative error of {error:.1e}")
    turns = itertools.cycle(input_sets)
    samples = time_in_turns([lambda rival=rival: rival(*next(turns)) for rival in rivals.values()], ROUNDS, BATCH_US)
    return {label: statistics.median(us) for label, us in zip(rivals, samples, strict=True)}


def markdown(times: dict[str, dict[str, float]], budget: int) -> str:
    import torch
    import triton

    card = require_card()
    caption = (
        f"{card.name}, driver {card.driver}, PyTorch {torch.__version__}, Triton {triton.__version__}, "
        f"{datetime.date.today().isoformat()}. Median microseconds, after a search of {budget} candidates. "
        "The last column is over `torch.compile`, or over eager where that is one call of cuBLAS."
    )
    rows = [["case", *TITLES.values(), "the export's speed over PyTorch"]]
    for name, us in times.items():
        cells = (f"{us[label]:,.1f}" if label in us else "" for label in TITLES)
        rows.append([name, *cells, f"**{us.get('compile', us['eager']) / us['triton']:.3f}**"])
    return captioned(caption, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=DEFAULT_CASES, help="names of the catalogue")
    parser.add_argument("--budget", type=int, default=BUDGET, help="candidates for each case")
    parser.add_argument("--out", type=Path, help="write the table here too")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.cases if name not in CASES]:
        parser.error(f"unknown case {unknown[0]!r}")
    require_card()
    times = {}
    with tempfile.TemporaryDirectory() as scratch, keeping_workers():
        os.environ.update(LOOPWRIGHT_HOME=scratch, CUPY_ACCELERATORS="", TORCHINDUCTOR_COMPILE_THREADS="1")
        for name in arguments.cases:
            result = lw.tune(pipeline_of(name), for_format="triton", budget=arguments.budget, early_stop=False)
            times[name] = race(name, result, tempfile.mkdtemp(dir=scratch))
            print(name, dict(result.decisions), times[name], file=sys.stderr, flush=True)
            if arguments.out:
                arguments.out.parent.mkdir(parents=True, exist_ok=True)
                arguments.out.write_text(markdown(times, arguments.budget))
    print(markdown(times, arguments.budget))


if __name__ == "__main__":
    try:
        main()
    except lw.Error as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
