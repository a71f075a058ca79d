"""`export`: a schedule as files for another project."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path

from loopwright import plugins
from loopwright.api.tuning import Result
from loopwright.exports.common.request import Measurement, Request
from loopwright.ir.schedule.schedule import Schedule
from loopwright.support.errors import ArgumentError
from loopwright.support.user_files import Destination


def export(
    source: Result | Schedule,
    to: str | plugins.Printer,
    out: str | os.PathLike[str],
    *,
    name: str | None = None,
    store: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
) -> list[Path]:
    """Write a schedule into the folder `out`, and return the files' paths.

    `to` is "cuda", "torch", "halide", "triton", "kernel-tuner", "wgsl", "hlsl", or a printer of your own. `name` is
    that of the function and its files, by default the pipeline's. Given a result of `tune`, the files say where it was
    measured. "kernel-tuner" takes its records from `store`. Only the unchanged files of an earlier export are
    replaced, unless `overwrite` is set.
    """
    if not isinstance(source, Result | Schedule):
        raise ArgumentError(f"export takes a schedule or a result of tune, not {type(source).__name__}")
    if isinstance(source, Schedule):
        return write(source, None, to, out, name, store, overwrite)
    return write(source.schedule, measurement_of(source), to, out, name, store, overwrite)


def measurement_of(result: Result) -> Measurement | None:
    return Measurement(result.card, result.time_us) if result.measured and result.card else None


def write(
    schedule: Schedule,
    measurement: Measurement | None,
    to: str | plugins.Printer,
    out: str | os.PathLike[str],
    name: str | None,
    store: str | os.PathLike[str] | None,
    overwrite: bool,
) -> list[Path]:
    """Run the printer `to` on a schedule, and write its files into the folder `out`."""
    if name is not None and not (isinstance(name, str) and name):
        raise ArgumentError(f"name must be some text, not {name!r}")
    records, folder = None if store is None else Path(store).expanduser(), Path(out).expanduser()
    with plugins.keeping_output_for_the_result():
        files = plugins.printer(to)(Request(schedule, name or schedule.pipeline.name, measurement, records))
    _check_files(files)
    Destination(folder, "export", overwrite).write({file: text.encode() for file, text in files.items()})
    return [folder / file for file in files]


def _check_files(files: object) -> None:
    """Raise unless a printer returned text under plain names, which cannot lead out of the folder."""
    if not isinstance(files, Mapping) or not all(isinstance(part, str) for pair in files.items() for part in pair):
        raise ArgumentError(f"a printer must return each file's text by its name, not {files!r:.80}")
    for file in files:
        if file in ("", "..") or Path(file).name != file or "\0" in file:
            raise ArgumentError(f"a printer's files need plain names, not {file!r}; lw.printing.identifier makes one")
