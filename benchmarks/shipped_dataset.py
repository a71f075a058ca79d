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
from loopwright.datasets.workloads.replay_spaces import replay_spaces
from loopwright.ir.pipeline.serialization import fingerprint
from loopwright.measure.runtime.device import local_cards
from loopwright.measure.workers.resources import local_resources, of_one_model
from loopwright.search.collection.collector import Collector, Job
from loopwright.search.collection.tally import Tally

WORKLOADS = 375
TO_TRAIN, HELD_OUT = 80, 208
"""How many schedules of each workload are measured.

Many small samples train a model best, and large ones score it best.
"""
SOFTMAX_PINS = {"exp.inline": True, "divide.serial_i": 1, "divide.threads_j": 32, "sum.serial_i": 1, "max.serial_i": 1}
"""Anderson2021's space of the softmax is the only baseline's space that is too large to measure without pins."""


def jobs() -> Iterator[Job]:
    """Yield the dataset's jobs.

    The exhaustive spaces are spread out, since together they would leave the cores idle.
    """
    spaces = replay_spaces()
    for number, pipeline in enumerate(itertools.islice(generate(), WORKLOADS)):
        if spaces and not number % 12:
            whole, pin = spaces.pop()
            yield Job(whole, None, pin)
        yield Job(pipeline, HELD_OUT if is_held_out(fingerprint(pipeline)) else TO_TRAIN)


def baseline_jobs() -> Iterator[Job]:
    """Yield the float32 spaces again, under each baseline's rules."""
    for pipeline, _ in replay_spaces():
        if all(spec.dtype.name == "float32" for spec in pipeline.inputs.values()):
            yield Job(pipeline, None, {}, "li2018")
            yield Job(pipeline, None, SOFTMAX_PINS if pipeline.name == "softmax" else {}, "anderson2021")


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
