"""The papers' applications: our default against real Halide's two autoschedulers and `torch.compile`.

    python benchmarks/applications.py build samples tune build race --out benchmarks/results/applications

The steps add to one file of results, so they can run on different machines. All but `race` skip what is done.

    build    needs Halide: compile each autoscheduler's samples, and our schedule for Halide once there is one
    samples  needs a GPU: time every sample, to find each autoscheduler's best
    tune     run our searches, of which the default needs a GPU
    race     needs a GPU: check the winners against each other, and time them in turns
"""

from __future__ import annotations

import argparse
import datetime
import itertools
import json
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from threading import Barrier, Lock

from application_tables import markdown
from halide_study import MOST_ERROR, OURS, PLUGINS, HalideKernel
from waiting_watch import WaitingWatch

import loopwright as lw
from loopwright.codegen.cuda.nvrtc import compiler_version
from loopwright.datasets.workloads.applications import APPLICATIONS
from loopwright.measure.runtime.device import require_card
from loopwright.measure.timing.turns import rotations, take_turns
from loopwright.search.strategies import DEFAULT_STRATEGY, STRATEGIES

SAMPLES = ("Li2018", *(f"Anderson2021-{number}" for number in range(16)))
BY_MODEL = {"budget": 0, "target": "h200"}
SEARCHES = {
    "default": {},
    "for Halide": BY_MODEL | {"rules": "halide"},
    "li2018": BY_MODEL | OURS["li2018"],
    "one-shot": BY_MODEL | OURS["one-shot"],
    "search": BY_MODEL | {"rules": "anderson2021", "model": "anderson2021"},
    "space": BY_MODEL | {"model": "anderson2021"},
    "model": BY_MODEL,
}
"""The options of our searches. Only the default measures. The last four, and then it, each change one thing."""
ROUNDS, BATCH_US = 7, 3000.0
HIGHEST = {"uint8": 256, "uint16": 1024}
"""Inputs are like the applications' own: bytes, a sensor's ten bits, or else floats between 0 and 1."""


def input_sets(pipeline: lw.Pipeline) -> list[list]:
    import cupy

    specs, generator = pipeline.inputs.values(), cupy.random.default_rng(0)
    copies = rotations(sum(spec.bytes for spec in specs), require_card().target.l2_bytes)
    return [
        [(generator.random(x.shape, "float32") * HIGHEST.get(x.dtype.name, 1)).astype(x.dtype.numpy) for x in specs]
        for _ in range(copies)
    ]


def error_of(results: object, reference: object) -> float:
    """Return the largest relative error of any output, in the Euclidean norm."""
    import cupy

    outputs = ([cupy.asarray(x).ravel().astype("float64") for x in (each if isinstance(each, tuple) else [each])]
               for each in (results, reference))  # fmt: skip
    errors = [cupy.linalg.norm(out - ref) / cupy.linalg.norm(ref) for out, ref in zip(*outputs, strict=True)]
    return float(cupy.array(errors).max())


def timed(rivals: dict[str, Callable], inputs: list[list], rounds: int) -> dict[str, dict]:
    """Check each rival against the first, and time those that agree in turns."""
    from loopwright.measure.timing.timer import Stopwatch

    reference, turns = next(iter(rivals.values()))(*inputs[0]), itertools.cycle(inputs)
    results = {label: {"error": error_of(rival(*inputs[0]), reference)} for label, rival in rivals.items()}
    watches = {}
    for label in (label for label in rivals if results[label]["error"] < MOST_ERROR):
        call = lambda rival=rivals[label]: rival(*next(turns))  # noqa: E731
        watch = Stopwatch(call)
        results[label]["waits"] = all(watch.once()[1] for _ in range(4))
        watches[label] = WaitingWatch(call) if results[label]["waits"] else watch
    for label, samples in zip(watches, take_turns([*watches.values()], rounds, BATCH_US), strict=True):
        results[label] |= {"time_us": round(statistics.median(samples), 2)}
    return results


def _processes(count: int | None = None) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(count, multiprocessing.get_context("spawn"))


def build(cases: dict[str, dict], arguments: argparse.Namespace) -> Iterator[str]:
    import application_libraries

    for name, case in cases.items():
        for label in SAMPLES:
            facts = application_libraries.build(name, label, arguments.libraries)
            if case.setdefault("samples", {}).get(label, {}).get("algorithm") != facts["algorithm"]:
                case["samples"][label] = facts
        if search := case.get("searches", {}).get("for Halide"):
            case["exported"] = application_libraries.build(name, "exported", arguments.libraries, search["decisions"])
        yield name


def _warm(name: str, library: Path) -> None:
    """Have the driver compile a library's PTX into its cache."""
    import cupy

    pipeline = lw.workloads.get(name)
    inputs = [cupy.zeros(spec.shape, spec.dtype.numpy) for spec in pipeline.inputs.values()]
    (kernel := HalideKernel(library, pipeline))(*inputs)
    cupy.cuda.Device().synchronize()
    kernel.library.free_memory()


def _untimed(case: dict) -> list[str]:
    return [label for label, facts in case["samples"].items() if not facts.keys() & {"error", "refusal"}]


def warm_up(cases: dict[str, dict], libraries: Path) -> None:
    """Run each sample once, on all cores. One that fails counts as refused."""
    with _processes() as pool:
        runs = {
            (name, label): pool.submit(_warm, name, libraries / f"{name}.{label}.so")
            for name, case in cases.items()
            for label in _untimed(case)
        }
        for (name, label), run in runs.items():
            if error := run.exception():
                cases[name]["samples"][label]["refusal"] = str(error)


def samples(cases: dict[str, dict], arguments: argparse.Namespace) -> Iterator[str]:
    warm_up(cases, arguments.libraries)
    for name in [name for name, case in cases.items() if _untimed(case)]:
        _time_samples(name, cases[name], arguments.libraries)
        yield name


def _time_samples(name: str, case: dict, libraries: Path) -> None:
    pipeline = lw.workloads.get(name)
    halides = {label: HalideKernel(libraries / f"{name}.{label}.so", pipeline) for label in _untimed(case)}
    results = timed({"ours": lw.build(lw.Space(pipeline).default.schedule), **halides}, input_sets(pipeline), rounds=1)
    for label, kernel in halides.items():
        case["samples"][label] |= results[label]
        kernel.library.free_memory()


def _searched(name: str, label: str) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        began = time.monotonic()
        result = lw.tune(lw.workloads.get(name), **SEARCHES[label], store=Path(folder, "records"))
    return {
        "seconds": round(time.monotonic() - began, 1),
        "measurements": len(result.trials) if result.measured else 0,
        "launches": len(result.schedule.plan.launches),
        "decisions": dict(result.decisions),
    }


def tune(cases: dict[str, dict], arguments: argparse.Namespace) -> Iterator[str]:
    """Searches that run side by side share the cores and take turns on the card, so each takes longer than alone."""
    pairs = itertools.product(arguments.searches, cases)
    wanted = [(name, label) for label, name in pairs if label not in cases[name].setdefault("searches", {})]
    with _processes(arguments.jobs) as pool:
        runs = {pool.submit(_searched, *pair): pair for pair in wanted}
        for run in as_completed(runs):
            name, label = runs[run]
            if not (error := run.exception()):
                cases[name]["searches"][label] = run.result() | {"side_by_side": arguments.jobs}
            yield f"{name}, {label}: {error or run.result()['seconds']}"


def _our_kernels(pipeline: lw.Pipeline, searches: dict[str, dict]) -> Iterator[tuple[str, lw.Kernel]]:
    for label, options in SEARCHES.items():
        if label in searches:
            rules = options.get("rules", STRATEGIES[options.get("strategy", DEFAULT_STRATEGY)].rules)
            yield label, lw.build(lw.Space(pipeline, rules=rules).complete(searches[label]["decisions"]).schedule)


def race(cases: dict[str, dict], arguments: argparse.Namespace) -> Iterator[str]:
    """Each application compiles in a process of its own. When all are ready, they have the card one at a time."""
    with multiprocessing.Manager() as manager, _processes(len(cases)) as pool:
        shared = arguments.libraries, manager.Barrier(len(cases)), manager.Lock()
        for name, run in {name: pool.submit(_raced, name, case, *shared) for name, case in cases.items()}.items():
            if not (error := run.exception()):
                cases[name]["race"] = run.result()
            yield f"{name}: {error or 'done'}"


def _raced(name: str, case: dict, libraries: Path, ready: Barrier, card: Lock) -> dict[str, dict]:
    import application_peers
    import cupy

    refused = {}
    try:
        pipeline = lw.workloads.get(name)
        inputs = input_sets(pipeline)
        rivals = dict(_our_kernels(pipeline, case["searches"]))
        rivals |= {label: HalideKernel(libraries / f"{name}.{x}.so", pipeline) for label, x in _halides(case).items()}
        for rival in rivals.values():
            rival(*inputs[0])
        application_peers.autotune_under(card)
        try:
            (peer := application_peers.compiled(name, inputs[0]))(*inputs[0])
            rivals["torch.compile"] = peer
        except RuntimeError as error:
            refused["torch.compile"] = {"refusal": str(error)[:300]}
        cupy.cuda.Device().synchronize()
    finally:
        ready.wait()
    with card:
        return timed(rivals, inputs, ROUNDS) | refused


def _halides(case: dict) -> dict[str, str]:
    """Return the labels of the libraries that race: each plugin's fastest sample, and our exported schedule."""
    times = {label: each["time_us"] for label, each in case["samples"].items() if "time_us" in each}
    found = {plugin: min((x for x in times if x.startswith(plugin)), key=times.get, default="") for plugin in PLUGINS}
    found["exported"] = "exported" if "launches" in case.get("exported", {}) else ""
    return {rival: label for rival, label in found.items() if label}


STEPS = {step.__name__: step for step in (build, samples, tune, race)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("steps", nargs="+", choices=STEPS)
    parser.add_argument("--only", nargs="+", choices=APPLICATIONS, default=list(APPLICATIONS), metavar="APPLICATION")
    parser.add_argument("--searches", nargs="+", choices=SEARCHES, default=list(SEARCHES))
    parser.add_argument("--jobs", type=int, default=1, help="how many searches run side by side")
    parser.add_argument("--libraries", type=Path, default=Path("halide_libraries"))
    parser.add_argument("--out", type=Path, default=Path("applications"), help="the files' path, with no suffix")
    arguments = parser.parse_args()
    results = Path(f"{arguments.out}.json")
    report = json.loads(results.read_text()) if results.exists() else {"cases": {}}
    cases = {name: report["cases"].setdefault(name, {}) for name in arguments.only}
    arguments.libraries.mkdir(parents=True, exist_ok=True)
    os.environ.update(CUPY_ACCELERATORS="", CUDA_CACHE_MAXSIZE=str(1 << 31))
    for step in arguments.steps:
        if step == "race":
            report |= {"card": require_card().name, "compiler": compiler_version(), "date": str(datetime.date.today())}
        for done in STEPS[step](cases, arguments):
            results.write_text(json.dumps(report) + "\n")
            print(step, done, flush=True)
    if "card" in report:
        Path(f"{arguments.out}.md").write_text(tables := markdown(report))
        print(tables)


if __name__ == "__main__":
    main()
