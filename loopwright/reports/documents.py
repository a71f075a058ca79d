"""The JSON documents that a report is made from: a tuning run, or a comparison."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Final

from loopwright.ir.pipeline.size_sources import sizes_in
from loopwright.search.tree.trial import Trial, time_label
from loopwright.support.errors import FormatError
from loopwright.support.formats import check_version, header

if TYPE_CHECKING:
    from loopwright.api.tuning import Result

RUN, COMPARISON = "loopwright.run", "loopwright.comparison"
DOCUMENT_VERSION: Final = 1
FILES: Final = ("run.json", "comparison.json")


def headed(kind: str, **content: Any) -> dict[str, Any]:
    return {**header(kind, DOCUMENT_VERSION), **content}


def of_result(result: Result) -> dict[str, Any]:
    ranged = result.schedule.pipeline
    trials = [
        {"decisions": dict(t.decisions), "status": t.status.value, "time_us": t.time_us, "predicted_us": t.predicted_us}
        | _if_composed(t)
        | ({"sizes": sizes_in(ranged, [x.shape for x in t.schedule.pipeline.inputs.values()])} if ranged.sizes else {})
        for t in result.trials
    ]
    facts: dict[str, Any] = {key: getattr(result, key) for key in ("time_us", "measured", "card", "stopped_early")}
    facts |= _if_composed(result) | by_size(result)
    schedule = json.loads(result.schedule.to_json())
    return headed(RUN, **facts, decisions=dict(result.decisions), trials=trials, schedule=schedule)


def by_size(result: Result) -> dict[str, Any]:
    return {"by_size": [each._asdict() for each in result.by_size]} if result.by_size else {}


def _if_composed(timed: Result | Trial) -> dict[str, bool]:
    return {"composed": True} if timed.composed else {}


def label_of(run: Mapping[str, Any]) -> str:
    """Return whether a run's result is "measured", "composed" or "predicted"."""
    return time_label(measured=run["measured"], composed=run.get("composed", False))


def label_of_trials(run: Mapping[str, Any]) -> str:
    """Return the label of the trials' times. It is "composed or measured" if a run has both kinds."""
    if label_of(run) == "predicted":
        return "predicted"
    return " or ".join(sorted({"composed" if trial.get("composed") else "measured" for trial in run["trials"]}))


def label_of_space(space: Mapping[str, Any]) -> str:
    """Return whether the times in a comparison's space are "measured", "composed" or "predicted"."""
    return str(space.get("times", "measured"))


def find(path: Path) -> Path:
    """Return the path of a document: `path` itself, or if it is a folder, the document in it that was written last."""
    if not path.is_dir():
        return path
    if not (found := [path / name for name in FILES if (path / name).exists()]):
        raise FormatError(f"{path} has no {' or '.join(FILES)}; `tune` and `compare` write them, given --out")
    return max(found, key=lambda file: file.stat().st_mtime)


def read(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except OSError as error:
        raise FormatError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise FormatError(f"cannot read {path}: it is not whole JSON: {error}") from None


def checked(document: Any) -> dict[str, Any]:
    if not isinstance(document, dict) or document.get("format") not in (RUN, COMPARISON):
        raise FormatError(f"it is neither a tuning run nor a comparison; those are in {' and '.join(FILES)}")
    check_version(document.get("version"), DOCUMENT_VERSION)
    return document
