"""Every strategy, and the two baselines, on the shipped exhaustive spaces. It needs no GPU.

python benchmarks/replayed.py --out benchmarks/results/replayed
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from table import captioned

import loopwright as lw
from loopwright.search.replay.sources import shipped

STRATEGIES = ("beam", "optuna", "evolution", "bayes", "descent", "random")
GUIDED, SIMPLER = ("beam", "optuna"), ("descent", "random")
BASELINES = ("li2018", "anderson2021-one-shot", "anderson2021-top5", "anderson2021")
BUDGET, SIGNIFICANT = 100, 0.05
TIMED_SPACE = "row_sum_float32_4096x12288"


def rows_of(comparison: dict, methods: tuple[str, ...], cell) -> list[list[str]]:
    found = {(result["space"], result["method"]): cell(result) for result in comparison["results"]}
    names = [space["space"] for space in comparison["spaces"]]
    return [["space", *(f"`{x}`" for x in methods)], *([name, *(found[name, x] for x in methods)] for name in names)]


def seconds_of_a_cold_command() -> float:
    with tempfile.TemporaryDirectory() as home:
        command = [sys.executable, "-m", "loopwright", "compare", TIMED_SPACE, "--seeds=20", f"--out={home}/out"]
        began = time.monotonic()
        subprocess.run(command, env=os.environ | {"LOOPWRIGHT_HOME": home}, capture_output=True, check=True)
        return time.monotonic() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, default=30)
    parser.add_argument("--out", type=Path, default=Path("replayed"), help="the table's path, with no suffix")
    arguments, seconds = parser.parse_args(), seconds_of_a_cold_command()
    options = {"budget": BUDGET, "seeds": arguments.seeds}
    ours = lw.compare("shipped", strategies=STRATEGIES, **options)
    theirs = lw.compare(*(name for name, x in shipped().items() if len(x.rows) > 1), strategies=BASELINES, **options)

    def needed(result: dict) -> str:
        count = result["median_measurements_to_share"]
        return f"{f'{count:g}' if count else f'over {BUDGET}'}; {result['share']['mean']:.3f}"

    losses = [
        [test["space"], f"`{test['first']}`", f"`{test['second']}`", test["measure"], f"{-test['lead']:.4f}"]
        for test in ours["tests"]
        if test["first"] in GUIDED
        and test["second"] in SIMPLER
        and test["lead"] < 0
        and test["adjusted_p"] < SIGNIFICANT
    ]
    setting = ours["environment"]
    parts = [
        captioned(
            f"{arguments.seeds} seeds, {setting['date']}. The median number of measurements to 0.98 of the optimum; "
            f"the mean share after {BUDGET}.",
            rows_of(ours, STRATEGIES, needed),
        ),
        captioned(
            f"Where beam search or Optuna is behind a simpler method, with an adjusted p under {SIGNIFICANT}:",
            [["space", "method", "behind", "share", "by"], *losses],
        ),
        captioned(
            "The baselines' mean share of the same optimum, in their own spaces:",
            rows_of(theirs, BASELINES, lambda result: f"{result['share']['mean']:.3f}"),
        ),
        f"`loopwright compare {TIMED_SPACE} --seeds 20 --out DIR`, with five strategies and {BUDGET} measurements,\n"
        f"takes {seconds:.0f} s on {setting['cores']} cores from an empty cache.\n",
    ]
    Path(f"{arguments.out}.md").write_text("\n".join(parts))
    print(*parts, sep="\n")


if __name__ == "__main__":
    main()
