"""Every strategy, and the two baselines, on the shipped spaces. It needs no GPU.

python benchmarks/replayed.py --out benchmarks/results/replayed
"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from pathlib import Path

from table import captioned

import loopwright as lw
from loopwright.reports.tables import overall_table
from loopwright.search.replay.sources import shipped

STRATEGIES = ("beam", "optuna", "evolution", "bayes", "descent", "random")
BASELINES = ("li2018", "anderson2021-one-shot", "anderson2021-top5", "anderson2021")
BUDGET, HARD_SCHEDULES = 100, 5000


def rows_of(comparisons: list[dict], methods: tuple[str, ...], cell: Callable[[dict], str]) -> list[list[str]]:
    found = {(result["space"], result["method"]): cell(result) for each in comparisons for result in each["results"]}
    names = dict.fromkeys(name for name, _ in found)
    rows = [[name, *(found.get((name, method), "") for method in methods)] for name in names]
    return [["space", *(f"`{method}`" for method in methods)], *rows]


def needed(result: dict) -> str:
    count = result["median_measurements_to_share"]
    return f"{f'{count:g}' if count else f'over {BUDGET}'}; {result['share']['mean']:.3f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--out", type=Path, default=Path("replayed"), help="the table's path, with no suffix")
    arguments, spaces = parser.parse_args(), shipped()
    options = {"budget": BUDGET, "seeds": arguments.seeds}
    hard_names = [name for name, space in spaces.items() if space.size("default") >= HARD_SCHEDULES]
    hard = lw.compare(*hard_names, strategies=STRATEGIES, **options)
    small = lw.compare(*(name for name in spaces if name not in hard_names), strategies=STRATEGIES, **options)
    theirs = lw.compare(*(name for name, x in spaces.items() if len(x.rows) > 1), strategies=BASELINES, **options)
    overall = overall_table(hard)
    parts = [
        captioned(
            f"{arguments.seeds} seeds and {BUDGET} measurements, {hard['environment']['date']}. "
            f"The spaces of {HARD_SCHEDULES:,} schedules or more, {overall.title}.",
            [row[:-1] for row in (overall.headers, *overall.rows)],
        ),
        captioned(
            "The median number of measurements to 0.98 of the optimum; the mean share at the end.",
            rows_of([hard, small], STRATEGIES, needed),
        ),
        captioned(
            "The baselines' mean share of the same optimum; of the best in their own space.",
            rows_of([theirs], BASELINES, lambda x: f"{x['share']['mean']:.3f}; {x['own_share']['mean']:.3f}"),
        ),
    ]
    Path(f"{arguments.out}.md").write_text("\n".join(parts))
    print(*parts, sep="\n")


if __name__ == "__main__":
    main()
