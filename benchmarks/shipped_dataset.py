"""Measure the shipped dataset, or a part of it. It resumes from its store.

python benchmarks/shipped_dataset.py --store hopper.sqlite
loopwright dataset hopper.sqlite --out datasets/hopper.parquet --overwrite
python benchmarks/shipped_dataset.py --baselines --store baselines.sqlite
loopwright dataset baselines.sqlite --out datasets/baselines.parquet --overwrite
"""

from __future__ import annotations

import argparse
import itertools
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from loopwright.api.options import deadline_after
from loopwright.cli.progress import collecting_progress
from loopwright.cost_model.models.named import DEFAULT_MODEL, as_model
from loopwright.datasets.records.splits import is_held_out
from loopwright.datasets.records.store import Store
from loopwright.datasets.workloads.generator import generate
from loopwright.datasets.workloads.replay_spaces import baseline_spaces, replay_spaces
from loopwright.ir.pipeline.serialization import fingerprint
from loopwright.measure.runtime.device import local_cards
from loopwright.measure.workers.resources import local_resources, of_one_model
from loopwright.search.collection.collector import Collector, Job
from loopwright.search.collection.tally import Tally

WORKLOADS = 375
TO_TRAIN, HELD_OUT = 80, 208
"""Schedules of each workload. Many small samples teach a model more, and large ones judge it better."""


def jobs() -> Iterator[Job]:
    """The whole spaces are spread among the first workloads: measured together, they would leave the cores idle."""
    spaces = replay_spaces()
    for number, pipeline in enumerate(itertools.islice(generate(), WORKLOADS)):
        if spaces and not number % 12:
            whole, pin = spaces.pop()
            yield Job(whole, None, pin)
        yield Job(pipeline, HELD_OUT if is_held_out(fingerprint(pipeline)) else TO_TRAIN)


def baseline_jobs() -> Iterator[Job]:
    return (Job(pipeline, None, pin, rules) for pipeline, rules, pin in baseline_spaces())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--skip", type=int, default=0, help="leave out so many of the first workloads")
    parser.add_argument("--store", type=Path, required=True)
    parser.add_argument("--seconds", type=float)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="the model that guides the sampling")
    parser.add_argument("--baselines", action="store_true", help="measure the baselines' spaces instead")
    arguments = parser.parse_args()
    cards, deadline = of_one_model(local_cards(), None), deadline_after(arguments.seconds)
    with (
        closing(Store(arguments.store)) as store,
        local_resources(cards) as resources,
        collecting_progress(None) as progress,
    ):
        collector = Collector(
            resources,
            store,
            as_model(arguments.model),
            Tally(resources.card.name, deadline=deadline, progress=progress),
        )
        report = collector.run(
            itertools.islice(baseline_jobs() if arguments.baselines else jobs(), arguments.skip, None)
        )
    print(vars(report))


if __name__ == "__main__":
    main()
