"""`train` and `evaluate`: fitting a cost model to a dataset, and scoring it on workloads that it has not seen."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from loopwright.cost_model.analytic import AnalyticModel
from loopwright.cost_model.examples import by_workload, timings
from loopwright.cost_model.metrics import Scores, score
from loopwright.cost_model.models import DEFAULT_MODEL, MODELS, ModelLike, as_model, blank_model
from loopwright.cost_model.protocol import CostModel, checked_predictions
from loopwright.datasets import files, splits
from loopwright.datasets.freshness import trusted
from loopwright.datasets.labels import FAMILIES, labels
from loopwright.datasets.records import Record
from loopwright.ir.errors import ArgumentError
from loopwright.measure.lab import Cores
from loopwright.measure.workers import CompilerPool
from loopwright.options import check_count, check_seed

LEAST_SCHEDULES = 20


@dataclass(frozen=True)
class Evaluation:
    split: str
    fitted: bool
    """Whether the model was first fitted to the rest of the data, since it was new or had seen what is held out."""
    workloads: dict[str, int]
    schedules: dict[str, int]
    """Both by family, and for "all"."""
    scores: dict[str, dict[str, Scores]]
    """By family, and then for the "model", the "analytic" one and a "random" pick."""


def train(*data: files.Source, model: ModelLike = DEFAULT_MODEL, split: str = "workloads", seed: int = 0) -> CostModel:
    """Fit a new model, or a copy of yours, to the shipped dataset or to `data`, less what the split holds out."""
    blank = blank_model(model, check_seed(seed))
    records, _ = splits.split(files.read(data), split)
    with closing(CompilerPool()) as cores:
        return _fitted(blank, records, cores, split)


def evaluate(
    *data: files.Source,
    model: ModelLike = DEFAULT_MODEL,
    split: str = "workloads",
    least: int = LEAST_SCHEDULES,
    seed: int = 0,
) -> Evaluation:
    """Score a model on the held-out workloads that have at least `least` timed schedules.

    A model that has seen nothing is first fitted to the rest. So is a shipped one that has seen held-out workloads,
    afresh. One of your own is scored as it is, on those that it has not seen.
    """
    check_count("least", least, least=2)
    judged, seed = as_model(model), check_seed(seed)
    rest, held_out = splits.split(files.read(data), split)
    has_seen = not judged.seen.isdisjoint(record.digest for record in held_out)
    is_shipped = isinstance(model, str) and model in MODELS
    fits = bool(rest) and not isinstance(judged, AnalyticModel) and (not judged.seen or (is_shipped and has_seen))
    with closing(CompilerPool()) as cores:
        unseen = [record for record in held_out if fits or record.digest not in judged.seen]
        groups = [group for group in by_workload(_fresh(unseen, cores)) if len(group) >= least]
        if not groups:
            raise ArgumentError(
                f"the split {split!r} holds out no workload that has {least} timed schedules and that the model has "
                "not seen; choose another split, such as 'all', or collect more"
            )
        judged = _fitted(blank_model(model, seed), rest, cores, split) if fits else judged
        predicted = {
            name: [checked_predictions(each, t.descriptions) for t in timings(groups, each.describe, cores)]
            for name, each in (("model", judged), ("analytic", AnalyticModel()))
        }
    measured = [np.array([record.time_us for record in group], float) for group in groups]
    result = Evaluation(split, fits, {}, {}, {})
    for family in ("all", *FAMILIES):
        if chosen := [n for n, group in enumerate(groups) if family in ("all", labels(group[0].pipeline).family)]:
            times = [measured[n] for n in chosen]
            result.workloads[family], result.schedules[family] = len(times), sum(map(len, times))
            scores = {name: score(times, [guesses[n] for n in chosen]) for name, guesses in predicted.items()}
            result.scores[family] = {**scores, "random": score(times, None)}
    return result


def _fitted(model: CostModel, records: Sequence[Record], cores: Cores, split: str) -> CostModel:
    groups = by_workload(_fresh(records, cores))
    if not groups:
        raise ArgumentError(
            f"the split {split!r} leaves no timed record to train on; the split 'none' holds nothing out"
        )
    model.fit(timings(groups, model.describe, cores))
    model.seen = frozenset(group[0].digest for group in groups)
    return model


def _fresh(records: Sequence[Record], cores: Cores) -> list[Record]:
    kept, stale = trusted(records, cores)
    for verdict in stale:
        logging.getLogger("loopwright").warning(
            "warning: left out %d of the %d records of %s, which are stale: the compiler no longer makes their machine "
            "code. `loopwright collect --renew` times a sample of them again.",
            len(verdict.stale), verdict.checked, verdict.kind,
        )  # fmt: skip
    return kept
