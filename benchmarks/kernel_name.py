"""What "cutlass" in a kernel's name does to its machine code and its speed.

    python benchmarks/kernel_name.py --out benchmarks/results/kernel_name

Each schedule is compiled under two names of one length, and the two take turns. Needs a Hopper GPU and PyTorch.
"""

from __future__ import annotations

import argparse
import datetime
import json
import random
import statistics
from contextlib import closing
from pathlib import Path

import numpy as np
from cases import pipeline_of
from scipy import stats

import loopwright as lw
from loopwright.codegen.cuda.nvrtc import compiler_version
from loopwright.measure.binaries.binary import CRASHED, Binary, compile_schedule
from loopwright.measure.runtime.device import require_card
from loopwright.measure.workers.compilers import CompilerPool

FAMILIES = {
    "float32": ("sgemm_4096", {}),
    "`mma.sync`, bfloat16": ("bf16_4096", {"matmul.instruction": "mma"}),
    "`mma.sync`, FP8": ("fp8_8192", {"matmul.instruction": "mma"}),
    "`wgmma`, bfloat16": ("bf16_4096", {"matmul.instruction": "wgmma"}),
    "`wgmma`, FP8": ("fp8_8192", {"matmul.instruction": "wgmma"}),
}
NAMES = ("control", "cutlass")
SCHEDULES, ROUNDS, BATCH_US = 12, 15, 2000.0


def neighbours(case: str, pin: dict) -> list[lw.Schedule]:
    """The default schedule, and others that answer one decision differently."""
    space = lw.Space(pipeline_of(case), pin={**pin, "matmul.prefix": "none", "matmul.split": 1})
    changes = [(d.name, choice) for d in space.default.decisions for choice in d.choices if choice != d.value]
    random.Random(0).shuffle(changes)
    candidates = (space.complete(dict([change])) for change in changes)
    return list(dict.fromkeys([space.default.schedule, *(c.schedule for c in candidates if c)]))[:SCHEDULES]


def compare(case: str, control: Binary, named: Binary, inputs: list) -> dict:
    from loopwright.measure.runtime.caller import Caller
    from loopwright.measure.timing.timer import time_in_turns

    callers = [Caller(pipeline_of(case), binary) for binary in (control, named)]
    plain, prefixed = time_in_turns([lambda call=call: call(inputs) for call in callers], ROUNDS, BATCH_US)
    return {
        "same_code": control.compiled.cubin.replace(*map(str.encode, NAMES)) == named.compiled.cubin,
        "same_result": all(a.equal(b) for a, b in zip(*(call(inputs) for call in callers), strict=True)),
        "samples_us": {name: [round(us, 2) for us in x] for name, x in zip(NAMES, (plain, prefixed), strict=True)},
    }


def gains(pair: dict) -> list[float]:
    return [plain / prefixed for plain, prefixed in zip(*pair["samples_us"].values(), strict=True)]


def interval(ratios: list[float]) -> str:
    """The geometric mean, with its 95% interval by Student's t."""
    logs = np.log(ratios)
    low, high = np.exp(stats.t.interval(0.95, len(logs) - 1, logs.mean(), stats.sem(logs) or 1e-12))
    return f"{np.exp(logs.mean()):.3f} ({low:.3f} to {high:.3f})"


def markdown(report: dict) -> str:
    lines = [
        f"{report['card']}, {report['compiler']}, {report['date']}. Speed with the name over speed without.",
        "",
        "| kernels | machine code differs | results differ | the default schedule | all schedules | worst | best |",
        "|---|" + "--:|" * 6,
    ]
    for family, pairs in report["families"].items():
        medians = [statistics.median(gains(pair)) for pair in pairs]
        cells = [f"{sum(not pair[key] for pair in pairs)} of {len(pairs)}" for key in ("same_code", "same_result")]
        cells += [interval(gains(pairs[0])), interval(medians), f"{min(medians):.3f}", f"{max(medians):.3f}"]
        lines.append(f"| {family} | {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("kernel_name"), help="the files' path, with no suffix")
    out, card = parser.parse_args().out, require_card()
    import peers

    report = {"card": card.name, "compiler": compiler_version(), "date": str(datetime.date.today()), "families": {}}
    with closing(CompilerPool()) as pool:
        for family, (case, pin) in FAMILIES.items():
            schedules, inputs = neighbours(case, pin), peers.draw(case)
            named = [schedule.prefix("matmul", name) for schedule in schedules for name in NAMES]
            binaries = [built.binary for built in pool.map(compile_schedule, named, CRASHED)]
            report["families"][family] = [
                {"steps": list(map(str, schedule.steps)), **compare(case, *pair, inputs)}
                for schedule, *pair in zip(schedules, binaries[::2], binaries[1::2], strict=True)
                if all(pair)
            ]
    Path(f"{out}.json").write_text(json.dumps(report) + "\n")
    Path(f"{out}.md").write_text(markdown(report))
    print(markdown(report))


if __name__ == "__main__":
    main()
