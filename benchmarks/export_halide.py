"""Schedules exported to Halide, in turns with Halide's two autoschedulers and with Triton through `torch.compile`.

    python benchmarks/export_halide.py --out benchmarks/results/export_halide.md

Needs a GPU, PyTorch, the `halide` wheel and a C++ compiler. With `--libraries DIR`, the builds are kept and reused; add
`--build-only` to make them on a machine that has no GPU, for one that has no Halide. The schedules are then those that
`tune --for halide` predicts to be best, and the table says so.
"""

from __future__ import annotations

import argparse
import datetime
import itertools
import json
import runpy
import statistics
import sys
import tempfile
from pathlib import Path

from halide_study import PLUGINS, HalideKernel
from run import relative_error
from table import captioned

import loopwright as lw
from loopwright.measure.runtime.device import require_card
from loopwright.measure.timing.turns import rotations

CASES = ("row_sum", "col_sum", "softmax_f32", "sgemm_1024")
ROUNDS, BATCH_US = 21, 3000.0
MOST_ERROR = 1e-5
COLUMNS = {
    "exported": "exported, in Halide",
    "own": "the same schedule, our CUDA",
    "Li2018": "Halide, Li2018",
    "Anderson2021": "Halide, Anderson2021",
    "torch": "`torch.compile`",
}


def build_export(tuned: lw.Schedule | lw.Result, path: Path) -> None:
    """Compile the exported Python file as it stands, for any x86-64 host."""
    import halide
    import halide_pipelines

    with tempfile.TemporaryDirectory() as folder:
        module = runpy.run_path(str(lw.export(tuned, "halide", folder)[0]))
    inputs, pipeline = module["build"]()
    # `halide_call.cpp` reads the shapes from the estimates, which change no code.
    buffers = [*zip(inputs, module["_INPUTS"], strict=True), *zip(pipeline.outputs(), module["_OUTPUTS"], strict=True)]
    for buffer, (*_, shape) in buffers:
        if shape:
            buffer.set_estimates([halide.Range(0, extent) for extent in shape[::-1]])
    target = halide.Target(module["GPU_TARGET"].replace("host", "x86-64-linux"))
    halide_pipelines.compile_library(pipeline, inputs, target, path)


def build_libraries(name: str, folder: Path, target: str | None) -> None:
    import halide_pipelines

    folder.mkdir(parents=True, exist_ok=True)
    for plugin in PLUGINS:
        if not (path := folder / f"{name}.{plugin}.so").exists():
            halide_pipelines.build_library(halide_pipelines.CASES[name](), plugin, path)
    result = lw.tune(lw.workloads.get(name), for_format="halide", target=target)
    build_export(result, folder / f"{name}.exported.so")
    facts = {"measured": result.measured, "decisions": dict(result.decisions), "schedule": result.schedule.to_json()}
    (folder / f"{name}.json").write_text(json.dumps(facts))


def race(name: str, folder: Path) -> dict[str, float]:
    """Check each rival, time them in turns, and return their median times."""
    import cupy
    import peers
    import torch

    from loopwright.measure.timing.timer import time_in_turns

    schedule = lw.Schedule.from_json(json.loads((folder / f"{name}.json").read_text())["schedule"])
    pipeline = schedule.pipeline
    copies = rotations(sum(spec.bytes for spec in pipeline.inputs.values()), require_card().target.l2_bytes)
    tensors = [peers.draw(name) for _ in range(copies)]
    arrays = [[cupy.from_dlpack(tensor) for tensor in each] for each in tensors]
    reference = torch.from_dlpack(pipeline.reference(*arrays[0]))
    halides = {label: HalideKernel(folder / f"{name}.{label}.so", pipeline) for label in ("exported", *PLUGINS)}
    variants = peers.variants(name, tensors[0])
    rivals = {label: (kernel, arrays) for label, kernel in {**halides, "own": lw.build(schedule)}.items()}
    rivals["torch"] = variants.get("compile", variants["eager"]), tensors
    for label, (rival, inputs) in rivals.items():
        if not (error := relative_error(torch.from_dlpack(rival(*inputs[0])), reference)) < MOST_ERROR:
            raise lw.Error(f"{label} is wrong: its relative error is {error}")
    turns = itertools.cycle(range(copies))
    calls = [lambda rival=rival, inputs=inputs: rival(*inputs[next(turns)]) for rival, inputs in rivals.values()]
    samples = time_in_turns(calls, ROUNDS, BATCH_US)
    for kernel in halides.values():
        kernel.library.free_memory()
    return dict(zip(rivals, map(statistics.median, samples), strict=True))


def markdown(times: dict[str, dict[str, float]], folder: Path) -> str:
    import torch

    rows = [["case", *COLUMNS.values(), "speed over Halide's better", "speed over PyTorch"]]
    for name, us in times.items():
        speeds = min(us[plugin] for plugin in PLUGINS) / us["exported"], us["torch"] / us["exported"]
        rows.append([name, *(f"{us[label]:,.1f}" for label in COLUMNS), *(f"**{speed:.2f}**" for speed in speeds)])
    measured = all(json.loads((folder / f"{name}.json").read_text())["measured"] for name in times)
    caption = (
        f"{require_card().name}, Halide 21.0.0, PyTorch {torch.__version__}, {datetime.date.today()}. "
        f"Median microseconds. Each schedule is the one that `tune --for halide` "
        f"{'measured as best' if measured else 'picks with no GPU, by the cost model'}. "
        "`torch.compile` gives Triton kernels, but cuBLAS for a product."
    )
    return captioned(caption, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=CASES, help=f"by default {', '.join(CASES)}")
    parser.add_argument("--libraries", type=Path)
    parser.add_argument("--build-only", action="store_true")
    parser.add_argument("--target", help="the card to build for, if it is not here")
    parser.add_argument("--out", type=Path, default=Path("export_halide.md"))
    arguments, times = parser.parse_args(), {}
    if unknown := set(arguments.cases).difference(CASES):
        parser.error(f"no such case: {', '.join(unknown)}; there are {', '.join(CASES)}")
    if arguments.build_only and not arguments.libraries:
        parser.error("--build-only needs --libraries")
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.libraries or Path(scratch)
        for name in arguments.cases:
            if arguments.build_only or not (folder / f"{name}.json").exists():
                build_libraries(name, folder, arguments.target)
            if arguments.build_only:
                continue
            try:
                times[name] = race(name, folder)
            except lw.Error as error:  # the other cases are still worth having
                print(f"{name}: {error}", file=sys.stderr)
                continue
            print(name, {label: round(us, 1) for label, us in times[name].items()}, file=sys.stderr)
            arguments.out.parent.mkdir(parents=True, exist_ok=True)
            arguments.out.write_text(markdown(times, folder))
    if times:
        print(arguments.out.read_text())
    sys.exit(0 if arguments.build_only or len(times) == len(arguments.cases) else 1)


if __name__ == "__main__":
    main()
