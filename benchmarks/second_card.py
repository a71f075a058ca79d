"""Measure a sample of the shipped schedules on another model of card, so that each has a time on both.

    python benchmarks/second_card.py --store second.sqlite
    loopwright dataset shipped second.sqlite --split workloads --out datasets/hopper.parquet --overwrite

The kinds take turns to give a workload, first of those that are held out of training. It resumes from its store.
"""

from __future__ import annotations

import argparse
import itertools
from collections import defaultdict
from contextlib import closing
from pathlib import Path

from renew_shipped import measure_again

from loopwright.datasets.records import files
from loopwright.datasets.records.labels import labels
from loopwright.datasets.records.record import Origin, Record
from loopwright.datasets.records.splits import is_held_out
from loopwright.datasets.records.store import Store
from loopwright.ir.pipeline.pipeline import pipeline_from_json
from loopwright.ir.schedule.schedule import subject_to_json
from loopwright.measure.runtime.device import require_card
from loopwright.measure.workers.resources import local_resources

LEAST_RECORDS = 10_200


def sample(records: list[Record]) -> list[Record]:
    kinds = defaultdict[str, defaultdict[str, list[Record]]](lambda: defaultdict(list))
    for record in records:
        if record.origin in (Origin.RANDOM, Origin.GUIDED) and record.time_us and not record.repeat:
            kinds[labels(record.pipeline).kind][record.digest].append(record)
    queues = (sorted(own.values(), key=lambda x: (not is_held_out(x[0].digest), -len(x))) for own in kinds.values())
    chosen: list[Record] = []
    for turn in itertools.zip_longest(*queues, fillvalue=[]):
        for workload in sorted(turn, key=len, reverse=True):
            chosen += workload if len(chosen) < LEAST_RECORDS else []
    return chosen


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--store", type=Path, default=Path("second.sqlite"))
    arguments, card = parser.parse_args(), require_card()
    records = sample([record for record in files.read([files.SHIPPED]) if record.card != card.name])
    with closing(Store(arguments.store)) as store, local_resources([card]) as resources:
        _, target = subject_to_json(pipeline_from_json(records[0].pipeline), card.target)
        done = {(record.digest, record.steps) for record in store.records()}
        missing = [x._replace(target=target) for x in records if (x.digest, x.steps) not in done]
        print(f"Measured {len(list(measure_again(missing, resources, store)))} workloads on {card.name}.")


if __name__ == "__main__":
    main()
