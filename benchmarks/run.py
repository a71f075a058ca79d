"""Tune cases from a cold store, time each winner in turns with PyTorch, and write the table that the docs show.

    python benchmarks/run.py row_sum sgemm_4096 --out benchmarks/results

Needs a GPU and PyTorch. The folder gets `results.json`, with every sample and schedule, and `results.md`.
"""

from __future__ import annotations

import argparse
import datetime
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from table import markdown

import loopwright as lw
from loopwright.codegen.nvrtc import compiler_version
from loopwright.datasets.workloads import CATALOGUE
from loopwright.measure.device import require_card
from loopwright.search.judges import FINALISTS

MEASUREMENTS = 256
ROUNDS, BATCH_US = 21, 3000.0


def tune(name: str, arguments: argparse.Namespace, folder: Path) -> tuple[lw.Result, float]:
    began = time.monotonic()
    result = lw.tune(
        lw.workloads.get(name),
        strategy=arguments.strategy,
        budget=arguments.measurements - FINALISTS,  # the finalists are measured a second time
        seed=arguments.seed,
        store=arguments.store or folder / "records.sqlite",
    )
    return result, time.monotonic() - began


def relative_error(outputs, references) -> float:
    """The largest ‖out - ref‖ / ‖ref‖ of any output."""
    pairs = zip(outputs, references, strict=True) if isinstance(references, tuple) else [(outputs, references)]
    return max(float((out.double() - ref.double()).norm() / ref.double().norm()) for out, ref in pairs)


def race(name: str, kernel: lw.Kernel) -> dict[str, dict]:
    import cupy
    import peers
    import torch

    from loopwright.measure.timer import rotations, time_in_turns

    pipeline = kernel.schedule.pipeline
    count = rotations(sum(spec.bytes for spec in pipeline.inputs.values()), kernel.schedule.target.l2_bytes)
    input_sets = [peers.draw(name) for _ in range(count)]
    wide = pipeline.reference(*(cupy.from_dlpack(x.double() if x.is_floating_point() else x) for x in input_sets[0]))
    reference = tuple(map(torch.from_dlpack, wide)) if isinstance(wide, tuple) else torch.from_dlpack(wide)
    rivals = {"loopwright": kernel, **peers.variants(name)}
    errors = [relative_error(rival(*input_sets[0]), reference) for rival in rivals.values()]
    turns = itertools.cycle(input_sets)
    samples = time_in_turns([lambda rival=rival: rival(*next(turns)) for rival in rivals.values()], ROUNDS, BATCH_US)
    del wide, reference
    cupy.get_default_memory_pool().free_all_blocks()
    torch.cuda.empty_cache()
    return {
        label: {"time_us": statistics.median(times), "error": error, "samples_us": [round(t, 2) for t in times]}
        for label, times, error in zip(rivals, samples, errors, strict=True)
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="+", help="names of workloads, or of their groups")
    parser.add_argument("--measurements", type=int, default=MEASUREMENTS, help="for each case, finalists included")
    parser.add_argument("--strategy", default="beam")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results")
    parser.add_argument("--store", type=Path, help="keep the records in this new file")
    arguments = parser.parse_args()
    if arguments.store and arguments.store.exists():
        parser.error(f"{arguments.store} exists, and a benchmark starts from a cold store")
    groups = [[name for name, w in CATALOGUE.items() if w.group == case] or [case] for case in arguments.cases]
    names = [lw.workloads.get(name).name for group in groups for name in group]
    card = require_card()
    arguments.out.mkdir(parents=True, exist_ok=True)

    with tempfile.TemporaryDirectory() as scratch:
        os.environ["LOOPWRIGHT_HOME"] = scratch  # no kernel is found already compiled
        # The peers compile side by side, and before our tuning: each times kernels, and would disturb the other.
        script = Path(__file__).with_name("peers.py")
        for process in [subprocess.Popen([sys.executable, script, name]) for name in names]:
            process.wait()
        import torch

        report = {
            "command": " ".join(["python benchmarks/run.py", *arguments.cases]),
            "date": datetime.date.today().isoformat(),
            "card": card.name,
            "driver": card.driver,
            "compiler": compiler_version(),
            "torch": torch.__version__,
            "cpus": os.cpu_count(),
            "options": {key: getattr(arguments, key) for key in ("measurements", "strategy", "seed")},
            "cases": {},
        }
        for name in names:
            result, seconds = tune(name, arguments, Path(scratch))
            report["cases"][name] = {
                "rivals": race(name, result.kernel),
                "tuning_seconds": round(seconds, 1),
                "statuses": Counter(trial.status for trial in result.trials),
                "trial_times_us": [trial.time_us and round(trial.time_us, 2) for trial in result.trials],
                "decisions": dict(result.decisions),
                "schedule": json.loads(result.schedule.to_json()),
            }
            (arguments.out / "results.json").write_text(json.dumps(report) + "\n")
            (arguments.out / "results.md").write_text(markdown(report))
            print(f"{name}: tuned in {seconds:.0f} s", file=sys.stderr)
    print(markdown(report))


if __name__ == "__main__":
    try:
        main()
    except lw.Error as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
