"""Tune six cases with Helion and with Loopwright, each from empty caches, and time the winners in turns.

    python benchmarks/helion_study.py --out benchmarks/results/helion

It needs a GPU, PyTorch and Helion. Helion's own search has no time limit, so `--effort` and `--seconds` pass on its
settings for a shorter one. The table says which were used. Cases that are not named keep their earlier results.
"""

from __future__ import annotations

import argparse
import datetime
import json
import os
import tempfile
import time
from importlib.metadata import version
from pathlib import Path

# Helion's timing process imports this file again. The other imports are in the functions, so as not to cost it time.


def raced(name: str) -> dict:
    import peers
    from cases import pipeline_of
    from helion_kernels import KERNELS
    from run import race

    import loopwright as lw

    inputs, began = peers.draw(name), time.monotonic()
    config = KERNELS[name].autotune(inputs)
    halfway = time.monotonic()
    result = lw.tune(pipeline_of(name))
    seconds = {"helion": halfway - began, "loopwright": time.monotonic() - halfway}
    rivals = race(name, result.kernel, peers_instead={"helion": KERNELS[name]})["rivals"]
    return {"rivals": rivals, "seconds": seconds, "config": repr(config), "decisions": dict(result.decisions)}


def markdown(report: dict) -> str:
    from table import captioned

    rows = [
        [
            "case",
            "Loopwright",
            "Helion",
            "our speed over Helion's",
            "our tuning, s",
            "Helion's tuning, s",
            "its effort, and limit in s",
        ]
    ]
    for name, case in report["cases"].items():
        ours, theirs = (case["rivals"][side]["time_us"] for side in ("loopwright", "helion"))
        seconds = (f"{case['seconds'][side]:.0f}" for side in ("loopwright", "helion"))
        rows.append([name, f"{ours:,.1f}", f"{theirs:,.1f}", f"**{theirs / ours:.3f}**", *seconds, case["effort"]])
    return captioned(f"{report['setting']} Median microseconds.", rows)


def main() -> None:
    from loopwright.measure.runtime.device import require_card

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", help="by default all six")
    parser.add_argument("--effort", choices=("quick", "full"), default="full", help="Helion's")
    parser.add_argument("--seconds", type=int, help="the most for each of Helion's searches")
    parser.add_argument("--out", type=Path, default=Path("helion"), help="the files' path, with no suffix")
    arguments = parser.parse_args()
    effort, results = f"`{arguments.effort}`, {arguments.seconds or 'none'}", Path(f"{arguments.out}.json")
    setting = (
        f"{require_card().name}, {os.cpu_count()} CPU cores, PyTorch {version('torch')}, Helion {version('helion')}, "
        f"{datetime.date.today()}."
    )
    report = {"setting": setting, "cases": json.loads(results.read_text())["cases"] if results.exists() else {}}
    with tempfile.TemporaryDirectory() as scratch:
        caches = "LOOPWRIGHT_HOME", "HELION_CACHE_DIR", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"
        os.environ |= {name: f"{scratch}/{name}" for name in caches} | {"HELION_AUTOTUNE_EFFORT": arguments.effort}
        os.environ |= {"HELION_AUTOTUNE_BUDGET_SECONDS": str(arguments.seconds)} if arguments.seconds else {}
        from helion_kernels import KERNELS  # which reads those settings

        for name in arguments.cases or KERNELS:
            report["cases"][name] = raced(name) | {"effort": effort}
            results.write_text(json.dumps(report) + "\n")
            Path(f"{arguments.out}.md").write_text(markdown(report))
    print(markdown(report))


if __name__ == "__main__":
    main()
