"""Real Halide, our two baselines and our default on the float32 cases, and what space, search and model each add.

    python benchmarks/halide_study.py --out benchmarks/results/halide

Needs a GPU, the `halide` wheel and a C++ compiler. With `--libraries DIR`, Halide's builds are kept and reused; add
`--build-only` to make them on a machine that has no GPU, for one that has no Halide.
"""

from __future__ import annotations

import argparse
import ctypes
import datetime
import itertools
import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from table import captioned

import loopwright as lw
from loopwright.codegen.cuda.nvrtc import compiler_version
from loopwright.measure.runtime.device import require_card
from loopwright.measure.timing.turns import rotations
from loopwright.measure.workers.processes import keeping_workers

PLUGINS = ("Li2018", "Anderson2021")
BUDGET = 64
OURS = {
    "li2018": {"strategy": "li2018", "budget": 0},
    "one-shot": {"strategy": "anderson2021-one-shot", "budget": 0},
    "top-5": {"strategy": "anderson2021-top5"},
    "autotuned": {"strategy": "anderson2021"},
    "space": {"strategy": "anderson2021", "rules": "default"},
    "search": {"strategy": "beam", "model": "anderson2021"},
    "default": {"early_stop": True},
}
"""The options of each of our searches. From "autotuned" on, each differs from the one before it in one respect."""
ROUNDS, BATCH_US = 7, 3000.0
MOST_ERROR = 0.01
"""The largest relative error.

It is loose, since a single thread that adds 2²⁶ terms in float32 loses about four digits.
"""


def build_libraries(folder: Path) -> None:
    """Build each case under each plugin. `cases.json` records the reason for each build that failed."""
    import halide
    import halide_pipelines

    folder.mkdir(parents=True, exist_ok=True)
    refusals: dict[str, dict[str, str]] = {name: {} for name in halide_pipelines.CASES}
    for (name, program), plugin in itertools.product(halide_pipelines.CASES.items(), PLUGINS):
        try:
            halide_pipelines.build_library(program(), plugin, folder / f"{name}.{plugin}.so")
        except (halide.HalideError, RuntimeError) as error:
            refusals[name][plugin] = " ".join(str(error).split())
    (folder / "cases.json").write_text(json.dumps(refusals))


class HalideKernel:
    def __init__(self, path: Path, pipeline: lw.Pipeline) -> None:
        import cupy

        self.library, self._pipeline = ctypes.CDLL(str(path.resolve())), pipeline
        self._outputs = [cupy.zeros(spec.shape, spec.dtype.numpy) for spec in pipeline.output_specs]
        self._context = ctypes.c_void_p(cupy.cuda.driver.ctxGetCurrent())

    def __call__(self, *inputs):
        addresses = [array.data.ptr for array in (*inputs, *self._outputs)]
        if status := self.library.call(self._context, (ctypes.c_uint64 * len(addresses))(*addresses)):
            raise lw.Error(f"Halide's pipeline returned error {status}")
        return self._pipeline.pack(self._outputs)


def tuned(pipeline: lw.Pipeline, options: dict, store: Path) -> tuple[lw.Kernel, dict]:
    began = time.monotonic()
    result = lw.tune(pipeline, **{"budget": BUDGET, "early_stop": False, **options}, store=store)
    facts = {
        "measurements": len(result.trials) if result.measured else 0,
        "seconds": round(time.monotonic() - began, 1),
    }
    return result.kernel, facts | {"decisions": dict(result.decisions)}


def has_one_schedule(pipeline: lw.Pipeline, rules: str) -> bool:
    return all(len(decision.choices) == 1 for decision in lw.Space(pipeline, rules=rules).default.decisions)


def race(pipeline: lw.Pipeline, rivals: dict[str, Callable]) -> dict[str, dict]:
    """Check each rival, and time them in turns. The same CUDA text is timed once."""
    import cupy

    from loopwright.measure.timing.timer import time_in_turns

    specs, generator = pipeline.inputs.values(), cupy.random.default_rng(0)
    copies = rotations(sum(spec.bytes for spec in specs), require_card().target.l2_bytes)
    input_sets = [[generator.standard_normal(spec.shape, "float32") for spec in specs] for _ in range(copies)]

    def flat(results):
        return [each.reshape(-1) for each in (results if isinstance(results, tuple) else [results])]

    reference = flat(pipeline.reference(*(x.astype("float64") for x in input_sets[0])))
    distinct = {getattr(rival, "source", label): rival for label, rival in rivals.items()}
    errors, turns = [], itertools.cycle(input_sets)
    for rival in distinct.values():
        pairs = zip(flat(rival(*input_sets[0])), reference, strict=True)
        errors.append(float(cupy.array([((out - ref) ** 2).sum() / (ref**2).sum() for out, ref in pairs]).max()) ** 0.5)
    if not all(error < MOST_ERROR for error in errors):
        raise lw.Error(f"a result is wrong; the errors are {errors}")
    samples = time_in_turns([lambda rival=rival: rival(*next(turns)) for rival in distinct.values()], ROUNDS, BATCH_US)
    results = {
        key: {"time_us": statistics.median(us), "error": error, "samples_us": [round(t, 2) for t in us]}
        for key, us, error in zip(distinct, samples, errors, strict=True)
    }
    return {label: results[getattr(rival, "source", label)] for label, rival in rivals.items()}


def run_case(name: str, plugins: list[str], libraries: Path, store: Path) -> dict[str, dict]:
    import cupy

    pipeline, rivals, facts = lw.workloads.get(name), {}, {}
    for label, options in OURS.items():
        if label in ("top-5", "autotuned") and has_one_schedule(pipeline, "anderson2021"):
            options = OURS["one-shot"]
        rivals[label], facts[label] = tuned(pipeline, options, store)
    halides = {plugin: HalideKernel(libraries / f"{name}.{plugin}.so", pipeline) for plugin in plugins}
    results = race(pipeline, halides | rivals)
    for kernel in halides.values():
        kernel.library.free_memory()
    cupy.get_default_memory_pool().free_all_blocks()
    return {label: result | facts.get(label, {}) for label, result in results.items()}


def markdown(report: dict) -> str:
    times = {name: {label: each["time_us"] for label, each in case.items()} for name, case in report["cases"].items()}

    def over_halide(us: dict[str, float]) -> float | None:
        return min((us[plugin] / us["default"] for plugin in PLUGINS if plugin in us), default=None)

    def table(head: list[str], columns: list[str], ratios: list[Callable]) -> list[list[str]]:
        rows = [
            [name, *(f"{us[c]:,.0f}" if c in us else "refused" for c in columns)]
            + [f"{value:,.2f}" if (value := ratio(us)) else "" for ratio in ratios]
            for name, us in times.items()
        ]
        means = [statistics.geometric_mean(filter(None, map(ratio, times.values()))) for ratio in ratios]
        return [head, *rows, ["geometric mean", *[""] * len(columns), *(f"**{mean:.2f}**" for mean in means)]]

    rungs = ["autotuned", "space", "search", "default"]
    head = ["case", "Halide, Li2018", "Halide, Anderson2021", "our `li2018`", "our one-shot", "top-5", "autotuned"]
    first = table(
        [*head, "default", "speed over Halide's better"],
        [*PLUGINS, "li2018", "one-shot", "top-5", "autotuned", "default"],
        [over_halide],
    )
    gains = [lambda us, pair=pair: us[pair[0]] / us[pair[1]] for pair in itertools.pairwise(rungs)]
    second = table(["case", "our space", "then beam search", "then the `learned` model"], [], gains)
    setting = f"{report['card']}, {report['compiler']}, Halide 21.0.0, {report['date']}. Median microseconds."
    steps = "From autotuned `anderson2021` to the default, the speed that each change gives over the one before it:"
    return f"{captioned(setting, first)}\n{captioned(steps, second)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", help="by default, all")
    parser.add_argument("--libraries", type=Path)
    parser.add_argument("--build-only", action="store_true")
    parser.add_argument("--resume", action="store_true", help="keep the cases that the files already have")
    parser.add_argument("--out", type=Path, default=Path("halide"), help="the files' path, with no suffix")
    arguments, failed = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as scratch, keeping_workers():
        libraries, results = arguments.libraries or Path(scratch), Path(f"{arguments.out}.json")
        card = None if arguments.build_only else require_card()
        if not (libraries / "cases.json").exists():
            build_libraries(libraries)
        if card is None:
            return
        refusals = json.loads((libraries / "cases.json").read_text())
        if unknown := set(arguments.cases).difference(refusals):
            parser.error(f"no such case: {', '.join(unknown)}; there are {', '.join(refusals)}")
        report = {"card": card.name, "compiler": compiler_version(), "date": str(datetime.date.today()), "cases": {}}
        report = json.loads(results.read_text()) if arguments.resume else report | {"refusals": refusals}
        if report["card"] != card.name:
            parser.error(f"{results} is from {report['card']}")
        os.environ.update(LOOPWRIGHT_HOME=scratch, CUPY_ACCELERATORS="")
        results.parent.mkdir(parents=True, exist_ok=True)
        for name in [name for name in arguments.cases or refusals if name not in report["cases"]]:
            plugins = [plugin for plugin in PLUGINS if plugin not in refusals[name]]
            try:
                cases = report["cases"] | {name: run_case(name, plugins, libraries, Path(scratch, "records"))}
            except lw.Error as error:  # the other cases are still worth having
                failed.append(name)
                print(f"{name}: {error}", file=sys.stderr)
                continue
            report["cases"] = {each: cases[each] for each in refusals if each in cases}
            results.write_text(json.dumps(report) + "\n")
            print(name, {label: round(each["time_us"]) for label, each in cases[name].items()}, file=sys.stderr)
    if report["cases"]:
        Path(f"{arguments.out}.md").write_text(markdown(report))
        print(markdown(report))
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
