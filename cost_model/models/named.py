"""The built-in models by name, and turning a name, a file or an object into a model."""

from __future__ import annotations

import copy
import functools
import os
from pathlib import Path
from typing import Final, TypeAlias

from loopwright.cost_model.models.analytic import AnalyticModel
from loopwright.cost_model.models.decisions import DecisionModel
from loopwright.cost_model.models.feature_model import FeatureModel
from loopwright.cost_model.models.learned import LearnedModel, NetworkModel, TreeModel
from loopwright.cost_model.models.model_files import reading_model
from loopwright.cost_model.models.protocol import CostModel, has_own, reads_decisions
from loopwright.support.errors import ArgumentError, FormatError, unknown

SHIPPED: Final = Path(__file__).parents[1] / "hopper.npz"
_LEARNED: Final = {"learned": LearnedModel, "trees": TreeModel, "network": NetworkModel, "anderson2021": NetworkModel}
_OWN_WEIGHTS: Final = {"anderson2021": SHIPPED.with_name("anderson2021.npz")}
"""A baseline's model is trained on schedules of the baseline's own space."""
MODELS: Final[dict[str, type[CostModel]]] = {**_LEARNED, "analytic": AnalyticModel, "decisions": DecisionModel}
DEFAULT_MODEL: Final = "learned"

ModelLike: TypeAlias = str | os.PathLike[str] | CostModel
"""A name, the file of a trained model, or an object."""


def as_model(model: ModelLike) -> CostModel:
    """Return the model that a name, a file or an object stands for.

    A learned model's name gives the shipped weights.
    """
    if isinstance(model, str) and model in MODELS:
        return copy.copy(_shipped(model))
    if isinstance(model, str) and not (Path(model).suffix or Path(model).expanduser().exists()):
        raise ArgumentError(unknown("model", model, MODELS))
    if isinstance(model, str | os.PathLike):
        return _from_file(model)
    if isinstance(model, type):
        raise ArgumentError(f"give a model, as {model.__name__}(), and not its class")
    if missing := [name for name in dir(CostModel) if not name.startswith("_") and not hasattr(model, name)]:
        raise ArgumentError(
            f"{type(model).__name__} is not a cost model: it lacks {', '.join(missing)}. "
            "A subclass of lw.CostModel needs only describe, predict and, if it learns, fit"
        )
    if not (has_own(model, "describe") or reads_decisions(model)):
        raise ArgumentError(f"{type(model).__name__} is not a cost model: it needs describe, or describe_decisions")
    return model


def blank_model(model: ModelLike, seed: int) -> CostModel:
    """Return a model of the same kind that can be fitted without changing the given one."""
    if isinstance(model, str) and model in _LEARNED:
        return _LEARNED[model](seed % 2**32)
    given = as_model(model)
    return type(given)(seed % 2**32) if type(given) in _LEARNED.values() else copy.deepcopy(given)  # type: ignore[call-arg]


def check_can_save(model: ModelLike, path: Path) -> None:
    """Raise the error that saving the model would raise, so that a command can refuse before it trains."""
    blank = blank_model(model, 0)
    if not has_own(blank, "save"):
        blank.save(path)
    if path.is_dir() or not os.access(path.parent, os.W_OK):
        raise ArgumentError(f"cannot write {path}: it must be a file, in a folder that exists and can be written")


@functools.cache
def _shipped(name: str) -> CostModel:
    return _LEARNED[name].load(_OWN_WEIGHTS.get(name, SHIPPED)) if name in _LEARNED else MODELS[name]()


def _from_file(path: str | os.PathLike[str]) -> CostModel:
    with reading_model(path) as (head, _):
        if head["parts"] == [FeatureModel.PART]:
            raise FormatError("it reads features of your own; name their function too, as FILE.py:FUNCTION=THIS_FILE")
        kind = {model.parts: model for model in _LEARNED.values()}[tuple(head["parts"])]
    return kind.load(path)
