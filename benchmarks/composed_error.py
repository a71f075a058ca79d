"""Composed times against those of the same schedules, run whole. It needs the card that the spaces were measured on.

python benchmarks/composed_error.py --out benchmarks/results/composed_error
"""

from __future__ import annotations

import argparse
import datetime
import random
import statistics
from contextlib import closing
from pathlib import Path

from applications import ROUNDS, input_sets, timed
from table import captioned

import loopwright as lw
from loopwright.measure.binaries.binary import CRASHED, compile_schedule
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("composed_error"), help="the table's path, with no suffix")
    arguments, card = parser.parse_args(), require_card()
    replays = [x for x in shipped().values() if isinstance(x, ComposedReplay) and x.card == card.name]
    samples, errors = {replay.name: sample(replay) for replay in replays}, {}
    with closing(CompilerPool()) as cores:
        texts = {name: cores.map(_compiled, [x for x, _ in drawn], CRASHED) for name, drawn in samples.items()}
        for name, drawn in samples.items():
            kernels = [lw.build(lw.Schedule.from_json(text)) for text in texts[name]]
            results = timed(dict(enumerate(kernels)), input_sets(kernels[0].schedule.pipeline), ROUNDS)
            errors[name] = [us / results[n]["time_us"] - 1 for n, (_, us) in enumerate(drawn)]
    errors["all"] = [error for own in errors.values() for error in own]
    rows = [
        [name, len(own), f"{statistics.median(map(abs, own)):.1%}", f"{min(own):+.1%} to {max(own):+.1%}"]
        for name, own in errors.items()
    ]
    caption = f"Composed times over measured ones, less 1. {card.name}, {datetime.date.today()}."
    table = captioned(caption, [["space", "schedules", "median size of the error", "range"], *rows])
    Path(f"{arguments.out}.md").write_text(table)
    print(table)


if __name__ == "__main__":
    main()
