"""Have Kernel Tuner search the space of the schedule that lies beside this file.

Its strategy chooses, and Loopwright compiles, checks and times: a schedule may have several launches, a workspace and
tensor maps, which Kernel Tuner's own backends cannot launch. With --replay, its simulation mode reads the cache file
instead, which needs neither a GPU nor Loopwright.
"""

# The export copies this file whole, so it may use only Loopwright's public names.
from __future__ import annotations

import argparse
import functools
import itertools
import json
import math
import operator
import queue
import random
import sys
import tempfile
import threading
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

Configuration = tuple[int | str, ...]
MOST_REVISITS = 5000
"""A search ends after this many steps in a row with no new configuration. A local search could loop for ever."""


def parameters(paths: Sequence[Mapping[str, Any]]) -> tuple[dict[str, list[int | str]], list[Configuration]]:
    """Return each decision's values, and each path through the tree as one value for every decision.

    Kernel Tuner wants all of a parameter's values to have one type. So a decision that a path does not pose is -1 among
    numbers, and "unused" among words.
    """
    names = list(dict.fromkeys(name for path in paths for name in path))
    columns: list[list[Any]] = []
    for name in names:
        is_words = any(isinstance(path.get(name), str) for path in paths)
        columns.append([str(path.get(name, "unused")) if is_words else int(path.get(name, -1)) for path in paths])
    if not names:  # Kernel Tuner needs a parameter
        names, columns = ["schedule"], [[0] * len(paths)]
    values = {name: sorted(set(column)) for name, column in zip(names, columns, strict=True)}
    return values, list(zip(*columns, strict=True))


def restriction(names: Sequence[str], configurations: Sequence[Configuration]) -> Any:
    """Return a constraint that allows only these configurations.

    It also prunes partial ones, since Kernel Tuner would otherwise walk the product of all the values.
    """
    from constraint import FunctionConstraint

    allowed, holders = set(configurations), defaultdict[tuple[str, int | str], int](int)
    for number, configuration in enumerate(configurations):
        for setting in zip(names, configuration, strict=True):
            holders[setting] |= 1 << number

    class Listed(FunctionConstraint):  # type: ignore[misc]
        def __call__(self, variables: Any, domains: Any, assignments: Any, forwardcheck: bool = False) -> bool:
            return bool(functools.reduce(operator.and_, (holders[setting] for setting in assignments.items()), -1))

    return Listed(lambda *values: values in allowed)


def listed(space: Any, most: int, seed: int) -> list[dict[str, Any]]:
    """Return the answers of every path, or of a random sample of `most`.

    Kernel Tuner holds the whole list in memory.
    """
    paths = [candidate.answers for candidate in itertools.islice(space.candidates(), most + 1)]
    if len(paths) <= most:
        return paths
    print(f"note: the space has over {most} schedules, so a random sample of it is searched", file=sys.stderr)
    generator = random.Random(seed)
    sample = itertools.chain([space.default], (space.draw(generator) for _ in range(most - 1)))
    return list({candidate.key: candidate.answers for candidate in sample}.values())


class _Runner:
    """Given to Kernel Tuner as a strategy, it runs the real one with itself in the place of the runner.

    Configurations go to `run`, or else to Kernel Tuner's own runner.
    """

    def __init__(self, strategy: str, run: Callable[..., Any] | None = None) -> None:
        self._strategy, self._run, self._idle = strategy, run, 0

    def tune(self, space: Any, runner: Any, options: Any) -> Any:
        from kernel_tuner.interface import strategy_map

        self._runner, options["strategy"] = runner, self._strategy
        if self._strategy == "greedy_ils":  # it alone takes for granted that every configuration has a neighbour
            near = space.get_random_neighbor
            space.get_random_neighbor = lambda *x, **how: near(*x, **how) or space.get_random_sample(1)[0]
        return strategy_map[self._strategy].tune(space, self, options)

    def run(self, configurations: Any, options: Any) -> Any:
        spent = options.budget.num_fevals
        results = (self._run or self._runner.run)(configurations, options)
        self._idle = self._idle + 1 if options.budget.num_fevals == spent else 0
        if self._idle > MOST_REVISITS:
            options.budget.max_fevals = spent
        return results

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_runner"), name)


class KernelTuner:
    """Adapts a Kernel Tuner strategy to Loopwright. Both want to own the loop, so Kernel Tuner's runs in a thread."""

    def __init__(
        self, scorer: Any, seed: int, strategy: str = "genetic_algorithm", budget: int = 0, most: int = 20_000
    ) -> None:
        self._space, self._strategy, self._budget = scorer.space, strategy, budget
        paths = listed(self._space, most, seed)
        self._values, configurations = parameters(paths)
        self._paths = dict(zip(configurations, paths, strict=True))
        self._results: dict[Configuration, dict[str, Any]] = {}
        self._waiting: list[Configuration] = []
        self._asked: dict[Any, Configuration] = {}
        self._batches: queue.SimpleQueue[list[Configuration] | BaseException] = queue.SimpleQueue()
        self._measured = threading.Semaphore(0)
        prepare_kernel_tuner(seed)
        threading.Thread(target=self._search, daemon=True).start()

    def ask(self, count: int) -> list[Any]:
        if not self._waiting:
            batch = self._batches.get()
            if isinstance(batch, BaseException):
                raise batch
            if not batch:
                self._batches.put(batch)  # it stays ended
            self._waiting = list(batch)
        taken, self._waiting = self._waiting[:count], self._waiting[count:]
        candidates = [self._space.complete(self._paths[configuration]) for configuration in taken]
        self._asked |= {candidate.key: each for candidate, each in zip(candidates, taken, strict=True)}
        return candidates

    def tell(self, trials: Sequence[Any]) -> None:
        from kernel_tuner.util import RuntimeFailedConfig

        for trial in trials:
            configuration = self._asked.pop(trial.key)
            outcome = {"time": trial.time_us / 1e3} if trial.time_us else {"__error__": RuntimeFailedConfig()}
            self._results[configuration] = dict(zip(self._values, configuration, strict=True)) | outcome
            self._measured.release()

    def _search(self) -> None:
        try:
            import kernel_tuner

            allowed = [restriction(list(self._values), list(self._paths))]
            budget = min(self._budget or len(self._paths), len(self._paths))
            # Simulation mode only keeps it from opening a device of its own.
            kernel_tuner.tune_kernel(
                "loopwright", "", 1, [], self._values, restrictions=allowed, lang="CUDA", simulation_mode=True,
                strategy=_Runner(self._strategy, self._run),
                strategy_options=limited(self._strategy, budget), quiet=True,
            )  # fmt: skip
            self._batches.put([])
        except BaseException as error:
            self._batches.put(error)

    def _run(self, wanted: Sequence[Sequence[Any]], options: Any) -> list[dict[str, Any] | None]:
        configurations = [tuple(each) for each in wanted]
        new = [each for each in dict.fromkeys(configurations) if each not in self._results]
        if new := new[: options.budget.get_evaluations_remaining()]:
            self._batches.put(new)
            for _ in new:
                self._measured.acquire()
            options.budget.add_evaluations(len(new))
        return [self._results.get(each) for each in configurations]


def prepare_kernel_tuner(seed: int) -> None:
    warnings.filterwarnings("ignore", "None of the tunable parameters specify thread block")  # the schedule does
    random.seed(seed)
    np.random.seed(seed % 2**32)


def limited(strategy: str, budget: int) -> dict[str, int]:
    """Return the options that limit a strategy to `budget`. Brute force accepts none."""
    return {} if strategy == "brute_force" else {"max_fevals": budget}


def read_cache(path: Path) -> dict[str, Any]:
    if not path.exists():
        fail(f"there is no {path}: the export found no measurements")
    beside = path.with_name(path.name.removesuffix(".cache.json") + ".schedule.json")
    try:
        cache = json.loads(path.read_bytes())
        if beside.exists() and json.loads(beside.read_bytes())["pipeline"]["digest"] != cache["pipeline"]:
            fail(f"{path} is left from another pipeline's export: this one found no measurements")
        names, values = cache["tune_params_keys"], cache["tune_params"]
        for key, entry in cache["cache"].items():
            is_known = key == ",".join(str(entry[name]) for name in names) and all(entry[n] in values[n] for n in names)
            if not is_known or not ("__error__" in entry or 0 < entry["time"] < math.inf):
                raise ValueError(f"the entry {key} has a wrong parameter or time")
        # Kernel Tuner goes by the order of the keys.
        head = {key: cache[key] for key in ("device_name", "kernel_name", "problem_size", "tune_params_keys")}
        return head | {"tune_params": {n: values[n] for n in names}, "objective": "time", "cache": cache["cache"]}
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        fail(f"{path} or the schedule beside it is damaged ({type(error).__name__}: {error}); export again")


def replay(path: Path, arguments: argparse.Namespace) -> dict[str, Any]:
    import kernel_tuner

    cache = read_cache(path)
    names = cache["tune_params_keys"]
    allowed = restriction(names, [tuple(entry[name] for name in names) for entry in cache["cache"].values()])
    prepare_kernel_tuner(arguments.seed)
    with tempfile.TemporaryDirectory() as folder:
        (copy := Path(folder, "cache.json")).write_text(json.dumps(cache))  # it cannot read one that was indented
        results, environment = kernel_tuner.tune_kernel(
            cache["kernel_name"], "", cache["problem_size"], [], cache["tune_params"], restrictions=[allowed],
            lang="CUDA", cache=copy, simulation_mode=True, strategy=_Runner(arguments.strategy), quiet=True,
            strategy_options=limited(arguments.strategy, min(arguments.budget, len(cache["cache"]))),
        )  # fmt: skip
    if "time" not in (best := environment.get("best_config", {})):
        fail("none of the configurations that were tried works")
    trials = len({tuple(result[name] for name in names) for result in results if result})
    decisions = {name: best[name] for name in names}
    return {"card": cache["device_name"], "time_us": best["time"] * 1e3, "trials": trials, "decisions": decisions}


def measure(path: Path, arguments: argparse.Namespace) -> dict[str, Any]:
    import loopwright as lw

    def search(scorer: Any, seed: int) -> KernelTuner:
        return KernelTuner(scorer, seed, arguments.strategy, arguments.budget, arguments.most)

    def refuse_predictions(trial: Any) -> None:
        if not trial.measured:
            fail(f"no GPU here is the target {target}; name one that is with --target, or use --replay")

    try:
        schedule = lw.Schedule.from_json(path.read_bytes())
        target = arguments.target or schedule.target.name
        result = lw.tune(
            schedule.pipeline, strategy=search, budget=arguments.budget, early_stop=False, seed=arguments.seed,
            target=target, store=arguments.store, progress=refuse_predictions,
        )  # fmt: skip
        winner = {arguments.out.name: result.schedule.to_json()}
        lw.export(result, lambda request: winner, arguments.out.parent, overwrite=arguments.overwrite)
    except (lw.Error, OSError) as error:
        fail(str(error))
    decisions = dict(result.decisions)
    return {"card": result.card, "time_us": result.time_us, "trials": len(result.trials), "decisions": decisions}


def fail(message: str) -> NoReturn:
    print(f"error: {message}", file=sys.stderr)
    sys.exit(2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--replay", action="store_true", help="search the cache file, in simulation mode")
    parser.add_argument("--strategy", default="genetic_algorithm", help="one of Kernel Tuner's")
    parser.add_argument("--budget", type=int, default=100, help="the most configurations to try")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--most", type=int, default=20_000, help="of a space with more schedules, search a sample")
    parser.add_argument("--target", help="the card to tune for, if not the schedule's")
    parser.add_argument("--store", type=Path, help="Loopwright's SQLite file of measurements")
    parser.add_argument("--out", type=Path, default=Path("best.schedule.json"), help="where the winner is written")
    parser.add_argument("--overwrite", action="store_true", help="replace a file at --out that is yours, or was edited")
    arguments, script = parser.parse_args(), Path(__file__)
    if min(arguments.budget, arguments.most) < 1:
        fail("--budget and --most must be 1 or more")
    run, suffix = (replay, ".cache.json") if arguments.replay else (measure, ".schedule.json")
    try:
        from kernel_tuner.interface import strategy_map

        if arguments.strategy not in strategy_map:
            fail(f"unknown strategy {arguments.strategy!r}: choose from {', '.join(strategy_map)}")
        found = run(script.with_suffix(suffix), arguments)
    except ImportError as error:
        fail(f"a package is missing: {error}")
    print(json.dumps(found | {"replayed": arguments.replay}, indent=2))


if __name__ == "__main__":
    main()
