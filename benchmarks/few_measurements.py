"""How near the shipped model comes to the best known schedule: with no measurement, with 32, and by default.

    python benchmarks/few_measurements.py --out benchmarks/results/few_measurements

Needs a GPU. The rivals are the winners of `run.py` that lie beside `--out`, and those of earlier searches in
`results/best_known.json`. A copy of that file, with any better schedule, is written too.
"""

from __future__ import annotations

import argparse
import datetime
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from table import captioned

import loopwright as lw
from loopwright.codegen.cuda.nvrtc import compiler_version
from loopwright.datasets.workloads.catalogue import YARDSTICK
from loopwright.measure.binaries.binary import compile_schedule
from loopwright.measure.runtime.device import require_card
from loopwright.measure.workers.processes import keeping_workers
from loopwright.measure.workers.resources import local_resources
from loopwright.support.errors import unknown

BEST_KNOWN = Path(__file__).parent / "results" / "best_known.json"
FEW = 32
FACTS = ("trials", "stopped_early", "decisions")
COLUMNS = ("no measurement", f"{FEW} measurements", "default")


def tune_by_command(name: str, folder: Path) -> tuple[lw.Schedule, dict]:
    """Run `loopwright tune` with no option, and time the whole command, Python's start included."""
    command = [
        sys.executable,
        "-m",
        "loopwright",
        "tune",
        name,
        "--json",
        "--out",
        folder,
        "--store",
        folder / "default",
    ]
    began = time.monotonic()
    report = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    if not report["measured"]:
        raise lw.Error("the search ran on no GPU")
    facts = {"seconds": round(time.monotonic() - began, 1), **{key: report[key] for key in FACTS}}
    return lw.Schedule.from_json((folder / "schedule.json").read_text()), facts


def race(schedules: dict[str, lw.Schedule]) -> dict[str, float]:
    """Check the schedules again and time them in turns. The same machine code is timed once."""
    binaries = {label: binary for label, each in schedules.items() if (binary := compile_schedule(each).binary)}
    distinct = {binary.code_hash: binary for binary in binaries.values()}
    with local_resources([require_card()]) as resources:
        pipeline, (gpu,) = schedules["default"].pipeline, resources.gpus
        outcomes = dict(zip(distinct, gpu.race(pipeline, list(distinct.values())), strict=True))
        gpu.release(pipeline)
    for label in COLUMNS:
        if (outcome := outcomes[binaries[label].code_hash]).time_us is None:
            raise lw.Error(f"{label}: {outcome.status}: {outcome.message}")
    return {label: us for label, binary in binaries.items() if (us := outcomes[binary.code_hash].time_us)}


def run_case(name: str, known: list[dict], long: int, folder: Path) -> tuple[dict, lw.Schedule]:
    pipeline, (by_default, facts) = lw.workloads.get(name), tune_by_command(name, folder)
    # A search reads from the store only the times of what it proposes, so sharing a store does not help it.
    found = [lw.tune(pipeline, budget=budget, store=folder / "default").schedule for budget in (0, FEW)]
    schedules = dict(zip(COLUMNS, [*found, by_default], strict=True))
    schedules |= {f"known {n}": lw.Schedule.from_json(json.dumps(each)) for n, each in enumerate(known)}
    if long:
        schedules["long"] = lw.tune(pipeline, budget=long, early_stop=False, seed=1, store=folder / "default").schedule
    times = race(schedules)
    fastest = schedules[min(times, key=times.get)]
    return {"times_us": times, **facts, "schedule": json.loads(by_default.to_json())}, fastest


def with_winners(known: dict[str, list[dict]], out: Path) -> dict[str, list[dict]]:
    for path in sorted(set(out.parent.glob("*.json")) - {out}):
        for name, case in json.loads(path.read_text()).get("cases", {}).items():
            if "schedule" in case and name in known and case["schedule"] not in known[name]:
                known[name].append(case["schedule"])
    return known


def markdown(report: dict) -> str:
    cases = report["cases"]
    shares = {
        name: [min(case["times_us"].values()) / case["times_us"][column] for column in COLUMNS]
        for name, case in cases.items()
    }
    seconds = [case["seconds"] for case in cases.values()]
    rows = [
        [
            name,
            f"{min(case['times_us'].values()):,.1f}",
            *(f"{x:.3f}" for x in shares[name]),
            case["trials"],
            case["seconds"],
        ]
        for name, case in cases.items()
    ]
    means = (f"**{statistics.geometric_mean(column):.3f}**" for column in zip(*shares.values(), strict=True))
    rows.append(["geometric mean", "", *means, "", f"median {statistics.median(seconds):.1f}, most {max(seconds)}"])
    head = ["case", "best known, µs", *COLUMNS, "its measurements", "its seconds"]
    setting = f"{report['card']}, {report['cpus']} CPU cores, {report['compiler']}, {report['date']}."
    return captioned(setting, [head, *rows])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", help="names from the catalogue; by default, the first 33")
    parser.add_argument("--long", type=int, default=0, help="also search each case with this many measurements")
    parser.add_argument("--out", type=Path, default=Path("few_measurements"), help="the files' path, with no suffix")
    parser.add_argument("--resume", action="store_true", help="keep the cases that the files already have")
    arguments, known = parser.parse_args(), json.loads(BEST_KNOWN.read_text())
    for name in set(arguments.cases).difference(lw.workloads.names()):
        parser.error(unknown("case", name, lw.workloads.names()))
    report = {"card": require_card().name, "cpus": os.cpu_count(), "compiler": compiler_version(), "cases": {}}
    report |= {"date": str(datetime.date.today()), "long": arguments.long}
    results, failed = Path(f"{arguments.out}.json"), []
    results.parent.mkdir(parents=True, exist_ok=True)
    if arguments.resume:
        earlier, known = (json.loads(path.read_text()) for path in (results, results.with_name(BEST_KNOWN.name)))
        if earlier["card"] != report["card"]:
            parser.error(f"{results} is from {earlier['card']}")
        report["cases"] = earlier["cases"]
    known = with_winners(known, results)
    with tempfile.TemporaryDirectory() as scratch, keeping_workers():
        os.environ.update(LOOPWRIGHT_HOME=scratch, CUPY_CACHE_DIR=f"{scratch}/cupy")  # nothing is found compiled
        for name in [name for name in arguments.cases or YARDSTICK if name not in report["cases"]]:
            try:
                case, best = run_case(name, known.get(name, []), arguments.long, Path(scratch) / name)
            except (lw.Error, subprocess.CalledProcessError) as error:  # the other cases are still worth having
                failed.append(name)
                print(f"{name}: {error}", file=sys.stderr)
                continue
            report["cases"][name], known[name] = case, [json.loads(best.to_json())]
            results.write_text(json.dumps(report) + "\n")
            Path(f"{arguments.out}.md").write_text(markdown(report))
            arguments.out.with_name(BEST_KNOWN.name).write_text(json.dumps(known) + "\n")
    if report["cases"]:
        print(markdown(report))
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
