"""Reading spaces that other tuners have measured: Kernel Tuner's caches, and results in the T4 format."""

from __future__ import annotations

import bz2
import gzip
import io
import json
import logging
import lzma
import math
import re
import statistics
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Final, NamedTuple

from loopwright.datasets.records.record import Choice, Record
from loopwright.measure.outcome import Status
from loopwright.support import limits
from loopwright.support.errors import FormatError, unknown

_OPENERS: Final[dict[bytes, Any]] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}
_MICROSECONDS: Final = {
    **dict.fromkeys(("", "ms", "milliseconds", "miliseconds"), 1e3),  # published files have that spelling
    **dict.fromkeys(("s", "seconds"), 1e6),
    **dict.fromkeys(("us", "µs", "microseconds"), 1.0),
    **dict.fromkeys(("ns", "nanoseconds"), 1e-3),
}
_FAILURES: Final = {
    **dict.fromkeys(("CompilationFailedConfig", "compile"), Status.COMPILE_ERROR),
    "timeout": Status.TIMEOUT,
    "correctness": Status.WRONG,
}
_INVALIDITIES: Final = ("correct", "compile", "runtime", "constraints", "timeout", "correctness")
_CACHE_COSTS: Final = ("compile_time", "verification_time", "benchmark_time")
_TIME_NAMES: Final = ("time", "runtime", "runtimes")
_RATE: Final = re.compile(r".*(/s|flops)", re.IGNORECASE)
_MISSPELT_NUMBER: Final = re.compile(r"[\d.]+(,[\d.,]+|\s*[mµun]?s)")
"""Matches times such as "0,5" or "0.5 ms", which must not be taken for the name of a failure."""
RATE_TOLERANCE: Final = 0.01
"""How far a rate times its time may vary, by rounding, if the rate is to count as another form of the time."""
_T4_COSTS: Final = ("compilation", "compilation_time", "validation", "runtimes")


class Row(NamedTuple):
    """One configuration of a measured space."""

    answers: Mapping[str, Choice]
    status: Status
    time_us: float | None
    cost_seconds: float = 0.0
    """How long compiling, checking and timing it took, if the file says."""
    record: Record | None = None


def is_other_tuners(path: Path) -> bool:
    """Return whether a file starts as JSON or as compressed data, which none of our own datasets does."""
    with path.open("rb") as file:
        start = file.read(256)
    return start.startswith(tuple(_OPENERS)) or start.lstrip(b"\xef\xbb\xbf\xff\xfe\0 \t\r\n").startswith((b"{", b"["))


def read_other_tuners(path: Path) -> tuple[list[Row], str | None]:
    """Return a file's configurations, and the name of the card if the file has it."""
    try:
        content = _parsed(_decompressed(path), path)
        if not isinstance(content, dict) or not content.keys() & {"cache", "results"}:
            raise FormatError("it is neither a Kernel Tuner cache nor in the T4 format")
        rows = list(_cache_rows(content) if "cache" in content else _t4_rows(content))
        if not any(row.time_us for row in rows):
            raise FormatError("no configuration in it has a time")
    except OSError as error:
        raise FormatError(f"cannot read {path}: {error.strerror or error}") from None
    except FormatError as error:
        raise FormatError(f"cannot read {path}: {error}") from None
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError, lzma.LZMAError, zlib.error) as error:
        raise FormatError(f"cannot read {path}: it is damaged ({type(error).__name__}: {error})") from None
    return rows, str(content["device_name"]) if content.get("device_name") else None


def _decompressed(path: Path) -> bytes | bytearray:
    """Return a file's bytes, decompressed if need be. Of an archive that was cut short, return as much as there is."""
    raw, content = limits.TUNER_CACHE_BYTES.read(path), bytearray()
    opener = next((opener for magic, opener in _OPENERS.items() if raw.startswith(magic)), None)
    if opener is None:
        return raw
    with opener(io.BytesIO(raw)) as file, suppress(EOFError):
        while part := file.read1(1 << 16):
            content += part
            limits.TUNER_CACHE_BYTES.check("its unpacked start", len(content), FormatError)
    return content


def _parsed(raw: bytes | bytearray, path: Path) -> Any:
    text = raw.decode(json.detect_encoding(raw), "replace")
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        start = re.search(r'"cache"\s*:\s*\{', text)
        if start is None:
            raise FormatError(f"it is not whole JSON: {error}") from None
        entries, end = _whole_entries(text, start.end())
        # An entry that is merely cut off has no other after it.
        if re.search(r'\}\s*,\s*"[^"]*"\s*:\s*\{', text[end:]):
            raise FormatError(f"it is damaged in the middle: {error}") from None
    logging.getLogger("loopwright").warning("note: %s is cut short; it has %d whole entries", path, len(entries))
    return json.loads(text[: start.end()] + "}}") | {"cache": entries}


def _whole_entries(text: str, end: int) -> tuple[dict[str, Any], int]:
    """Return the complete entries of a truncated cache from position `end` on, and the position after the last.

    A run that is stopped leaves its cache's JSON unclosed, and a copy may end anywhere.
    """
    entries, decoder, key = {}, json.JSONDecoder(), re.compile(r'\s*,?\s*"((?:[^"\\]|\\.)*)"\s*:\s*')
    with suppress(json.JSONDecodeError):
        while found := key.match(text, end):
            entries[found[1]], end = decoder.raw_decode(text, found.end())
    return entries, end


def _cache_rows(content: Mapping[str, Any]) -> Iterator[Row]:
    entries = [entry for entry in content["cache"].values() if "__error__" not in entry]
    _check_objectives(_names(content.get("objective")), entries)
    for entry in content["cache"].values():
        answers = {name: _choice(entry[name]) for name in content["tune_params_keys"]}
        cost = sum(_total(entry.get(name)) for name in _CACHE_COSTS) / 1e3
        yield _row(answers, entry.get("__error__") or entry.get("time"), _MICROSECONDS["ms"], cost)


def _t4_rows(content: Mapping[str, Any]) -> Iterator[Row]:
    if not str(version := content.get("schema_version", "1")).startswith("1"):
        raise FormatError(f"it has T4 schema version {version}, and this release reads version 1")
    unit, results = _unit((content.get("metadata") or {}).get("timeunit")), content["results"]
    names = list(dict.fromkeys(name for result in results for name in result["configuration"]))
    objectives = [name for each in (content, *results) for name in _names(each.get("objectives"))]
    measured = [{each.get("name"): each for each in result.get("measurements") or ()} for result in results]
    time_name = _t4_time_name(objectives, measured)
    if time_name == "time":
        _check_objectives(objectives, [{name: each[name].get("value") for name in each} for each in measured])
    for result, measurements in zip(results, measured, strict=True):
        answers = {name: _choice(result["configuration"].get(name)) for name in names}
        times, time = result.get("times") or {}, measurements.get(time_name)
        if (value := result.get("invalidity", "correct")) not in _INVALIDITIES:
            raise FormatError(unknown("invalidity", str(value), _INVALIDITIES))
        if value == "correct":
            if not time and (time_name != "time" or "runtimes" not in times):
                raise FormatError(f"the result for {json.dumps(answers)} is correct, but has no {time_name!r}")
            value = time["value"] if time else times["runtimes"]
        scale = _unit(time["unit"]) if time and time.get("unit") else unit
        yield _row(answers, value, scale, sum(_total(times.get(name)) for name in _T4_COSTS) * unit / 1e6)


def _t4_time_name(objectives: Sequence[str], measured: Sequence[Mapping[str, Any]]) -> str:
    """Return the measurement to rank by: the only objective if that is a time, and otherwise "time"."""
    if len(set(objectives)) != 1:
        return "time"
    name = objectives[0]
    units = {str(each[name].get("unit") or "").lower() for each in measured if name in each}
    is_time = units <= _MICROSECONDS.keys() and (any(units) or name.lower() in _TIME_NAMES)
    return name if units and is_time else "time"


def _check_objectives(objectives: Iterable[str], values: Sequence[Mapping[str, Any]]) -> None:
    """Refuse a space that was tuned for something other than time, which a replay would misjudge."""
    names = list(dict.fromkeys(objectives))
    if others := [name for name in names if name.lower() not in _TIME_NAMES and not _is_rate_of_time(name, values)]:
        raise FormatError(
            f"its objective {others[0]!r} is not a time, and a replay looks for the least time; "
            'to rank its configurations by time all the same, make "time" its only objective'
        )


def _is_rate_of_time(name: str, values: Sequence[Mapping[str, Any]]) -> bool:
    """Return whether an objective such as GFLOP/s is a fixed amount of work over the time, so that both rank alike."""
    pairs = ((_number(each.get(name)), _number(each.get("time"))) for each in values)
    work = [rate * time for rate, time in pairs if rate and time]
    return bool(_RATE.fullmatch(name) and work and max(work) <= min(work) * (1 + RATE_TOLERANCE))


def _names(objectives: Any) -> list[str]:
    return [objectives] if isinstance(objectives, str) and objectives else list(map(str, objectives or ()))


def _row(answers: Mapping[str, Choice], time: Any, microseconds: float, cost: float) -> Row:
    """Return the row of one configuration. `time` may be the name of a failure, and `microseconds` is its unit."""
    if number := _number(time):
        return Row(answers, Status.OK, number * microseconds, cost)
    if isinstance(time, str) and _MISSPELT_NUMBER.fullmatch(time.strip()):
        raise FormatError(f"the time {time!r} of {json.dumps(answers)} is not a plain number")
    return Row(answers, _FAILURES.get(str(time), Status.LAUNCH_ERROR), None, cost)


def _number(value: Any) -> float | None:
    """Return a measured value, or the mean of an array of them, as Kernel Tuner takes it. None is a failure."""
    if isinstance(value, list):
        numbers = [number for number in map(_number, value) if number]
        return statistics.fmean(numbers) if value and len(numbers) == len(value) else None
    if isinstance(value, str):
        with suppress(ValueError):
            value = float(value)
    return value if type(value) in (int, float) and 0 < value < 1e19 else None  # old caches mark a failure by 1e20


def _unit(name: object) -> float:
    if (plain := str(name or "").strip().lower()) not in _MICROSECONDS:
        raise FormatError(f"its times are in {name!r}, which is no known unit")
    return _MICROSECONDS[plain]


def _total(times: Any) -> float:
    return sum(
        x for x in (times if isinstance(times, list) else [times]) if type(x) in (int, float) and math.isfinite(x)
    )


def _choice(value: Any) -> Choice:
    is_quoted_number = isinstance(value, str) and re.fullmatch(r"0|-?[1-9][0-9]*", value)
    if is_quoted_number or (isinstance(value, float) and value.is_integer()):
        return int(value)
    return value if isinstance(value, bool | int | str) else json.dumps(value)
