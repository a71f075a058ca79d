"""The applications as shared libraries from real Halide: under its two autoschedulers, and with our exported schedule.

The algorithm is what the `halide` export writes. It is traced with `extra_precision` and built without `strict_float`,
so that Halide pays for none of NumPy's roundings or NaNs.
"""

from __future__ import annotations

import functools
import json
import multiprocessing
import runpy
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import halide as hl
import halide_pipelines
import numpy as np
from halide_pipelines import SMS, TARGET

import loopwright as lw
from loopwright.codegen.halide.algorithm import Algorithm, Needs
from loopwright.codegen.halide.scalars import stored_type
from loopwright.datasets.workloads.applications import APPLICATIONS
from loopwright.support.file_cache import digest

MOST_SECONDS = 900
"""A build that takes longer counts as refused."""


def loosely_traced(name: str) -> lw.Pipeline:
    case = APPLICATIONS[name]
    return replace(replace(case, allow=(*case.allow, "extra_precision")).traced(), name=name)


def _as_a_user_would_write(pipeline: lw.Pipeline) -> Algorithm:
    """Put short terms in their sums. The export gives most a Func, to keep NaNs, and Li2018 would store that whole."""
    return Algorithm(pipeline, Needs(), keeps_nans=False)


def _estimate(pipeline: lw.Pipeline, algorithm: Algorithm, inputs: list, outputs: list) -> None:
    """Tell the plugins and `halide_call.cpp` the shapes. It changes no code."""
    for buffer, spec in zip([*inputs, *outputs], [*pipeline.inputs.values(), *algorithm.result_specs], strict=True):
        buffer.set_estimates([hl.Range(0, extent) for extent in spec.shape[::-1]])


def unscheduled(pipeline: lw.Pipeline) -> halide_pipelines.Program:
    """Run the statements of the export's function `algorithm`, as it is for a schedule with no steps."""
    algorithm = _as_a_user_would_write(pipeline)
    names = {"hl": hl, **{name: hl.Var(name) for name in algorithm.names.variables}}
    names |= {name: hl.Func(name) for name in [*algorithm.funcs, *algorithm.results]}
    for name, (bits, values) in algorithm.tables.items():
        names[name] = hl.Buffer(np.array(values, np.ulonglong if bits == 64 else f"uint{bits}")).copy()
    for argument, spec in pipeline.inputs.items():
        name = algorithm.arrays[argument]
        names[name] = hl.ImageParam(eval(stored_type(spec.dtype)), len(spec.shape), name)
    exec("\n".join([*algorithm.helpers, *algorithm.lines, *algorithm.layouts]), names)
    inputs, outputs = [names[algorithm.arrays[x]] for x in pipeline.inputs], [names[x] for x in algorithm.results]
    _estimate(pipeline, algorithm, inputs, outputs)
    return halide_pipelines.Program(inputs, outputs)


def _options(sample: int) -> dict[str, object]:
    """Return the options that Halide's autotuning script gives a sample. Only the first has a wide beam."""
    common = {
        "parallelism": SMS,
        "randomize_tilings": 1,
        "freeze_inline_compute_root": 1,
        "random_dropout_seed": sample,
    }
    return common | ({"beam_size": 1, "random_dropout": 1} if sample else {"beam_size": 32})


def _by_plugin(name: str, label: str, path: Path) -> dict:
    plugin, _, sample = label.partition("-")
    program, began = unscheduled(loosely_traced(name)), time.monotonic()
    pipeline = halide_pipelines.scheduled(program, plugin, _options(int(sample)) if sample else None)
    seconds = round(time.monotonic() - began, 1)
    halide_pipelines.compile_library(pipeline, program.inputs, TARGET, path)
    return {"seconds": seconds, "launches": len(halide_pipelines.launches_of(pipeline, program.inputs))}


def _by_export(name: str, decisions: dict, path: Path) -> dict:
    schedule = lw.Space(loosely_traced(name), "h200", rules="halide").complete(decisions).schedule
    with tempfile.TemporaryDirectory() as folder:
        inputs, pipeline = runpy.run_path(str(lw.export(schedule, "halide", folder)[0]))["build"]()
    _estimate(schedule.pipeline, Algorithm(schedule.pipeline, Needs()), inputs, pipeline.outputs())
    halide_pipelines.compile_library(pipeline, inputs, TARGET, path)
    return {"launches": len(halide_pipelines.launches_of(pipeline, inputs))}


@functools.cache
def _algorithm_digest(name: str) -> str:
    algorithm = _as_a_user_would_write(loosely_traced(name))
    return digest(*algorithm.helpers, *algorithm.lines, *algorithm.layouts)


def _reporting(build, note: Path) -> None:
    try:
        facts = build()
    except (hl.HalideError, RuntimeError, lw.Error) as error:
        facts = {"refusal": " ".join(str(error).split())[:300]}
    note.write_text(json.dumps(facts))


def build(name: str, label: str, folder: Path, decisions: dict | None = None) -> dict:
    """Make `NAME.LABEL.so` unless it is up to date, and return the facts in `NAME.LABEL.json`.

    A label is "Li2018", "Anderson2021-N" for the Nth sample, or "exported" for the schedule with these `decisions`.
    Each build has a process of its own, since a plugin may abort or run out of memory.
    """
    library, note = folder / f"{name}.{label}.so", folder / f"{name}.{label}.json"
    made_of = {"algorithm": _algorithm_digest(name)} | ({"decisions": decisions} if decisions else {})
    if not note.exists() or any(json.loads(note.read_text()).get(key) != value for key, value in made_of.items()):
        note.unlink(missing_ok=True)
        making = (_by_plugin, name, label) if decisions is None else (_by_export, name, decisions)
        process = multiprocessing.get_context("fork").Process(
            target=_reporting, args=(functools.partial(*making, library), note)
        )
        process.start()
        process.join(MOST_SECONDS)
        cause = f"it took over {MOST_SECONDS} s" if process.is_alive() else "it crashed"
        process.kill()
        facts = json.loads(note.read_text()) if note.exists() else {"refusal": cause}
        note.write_text(json.dumps(facts | made_of))
    return json.loads(note.read_text())
