"""Composed times against those of the same schedules, run whole.

    python benchmarks/composed_error.py draw measure --out benchmarks/results/composed_error

`draw` needs no GPU. It lists the schedules and leaves their machine code in the cache, which takes a quarter of an hour
on one core. `measure` needs the card that the spaces were measured on.
"""

from __future__ import annotations

import argparse
import datetime
import json
import random
import statistics
from contextlib import closing
from pathlib import Path

from applications import ROUNDS, input_sets, timed
from table import captioned

import loopwright as lw
from loopwright.measure.binaries.binary import compile_schedule
from loopwright.measure.runtime.device import require_card
from loopwright.measure.workers.compilers import CompilerPool
from loopwright.search.replay.composed import Assembly
from loopwright.search.replay.sources import shipped
from loopwright.search.replay.spaces import ComposedReplay

RANDOM_SCHEDULES = 8


def sample(replay: ComposedReplay) -> list[tuple[Assembly, float]]:
    """Return the default and some random schedules, each with its composed time."""
    table, generator = replay.table("default"), random.Random(0)
    candidates = [table.default, *(table.draw(generator) for _ in range(RANDOM_SCHEDULES))]
    trials = replay.runner("default").run(candidates, [0.0] * len(candidates))
    return [(trial.candidate.source, trial.time_us) for trial in trials if trial.time_us]


def _compiled(assembly: Assembly) -> str:
    """Derive and compile a whole schedule, which leaves its machine code in the cache."""
    compile_schedule(schedule := assembly.schedule)
    return schedule.to_json()


def draw(drawn: Path, _: Path) -> None:
    replays = [replay for replay in shipped().values() if isinstance(replay, ComposedReplay)]
    samples = [(replay, *pair) for replay in replays for pair in sample(replay)]
    with closing(CompilerPool()) as cores:
        texts = cores.map(_compiled, [assembly for _, assembly, _ in samples], None)
        cases = [
            {"space": replay.name, "card": replay.card, "composed_us": time_us, "schedule": text}
            for (replay, _, time_us), text in zip(samples, texts, strict=True)
        ]
    drawn.parent.mkdir(parents=True, exist_ok=True)
    drawn.write_text(json.dumps(cases))


def errors_of(cases: list[dict]) -> list[float]:
    """Time one space's schedules in turns, and return each composed time over the measured one, less 1."""
    kernels = [lw.build(lw.Schedule.from_json(case["schedule"])) for case in cases]
    results = timed(dict(enumerate(kernels)), input_sets(kernels[0].schedule.pipeline), ROUNDS)
    return [case["composed_us"] / results[number]["time_us"] - 1 for number, case in enumerate(cases)]


def markdown(errors: dict[str, list[float]], card: str) -> str:
    rows = [
        [name, len(own), f"{statistics.median(map(abs, own)):.1%}", f"{min(own):+.1%} to {max(own):+.1%}"]
        for name, own in (errors | {"all": [error for own in errors.values() for error in own]}).items()
    ]
    caption = f"Composed times over measured ones, less 1. {card}, {datetime.date.today()}."
    return captioned(caption, [["space", "schedules", "median size of the error", "range"], *rows])


def measure(drawn: Path, table: Path) -> None:
    card, cases, errors = require_card().name, json.loads(drawn.read_text()), {}
    if others := {case["card"] for case in cases} - {card}:
        raise SystemExit(f"the spaces were measured on {', '.join(others)}, and this card is {card}")
    for name in dict.fromkeys(case["space"] for case in cases):
        errors[name] = errors_of([case for case in cases if case["space"] == name])
        table.write_text(markdown(errors, card))
    print(table.read_text())


STEPS = {step.__name__: step for step in (draw, measure)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("steps", nargs="+", choices=STEPS)
    parser.add_argument("--drawn", type=Path, default=Path("composed_error.runs/drawn.json"))
    parser.add_argument("--out", type=Path, default=Path("composed_error"), help="the table's path, with no suffix")
    arguments = parser.parse_args()
    for step in arguments.steps:
        STEPS[step](arguments.drawn, Path(f"{arguments.out}.md"))


if __name__ == "__main__":
    main()
