"""Whole models through `torch.compile(backend="loopwright")`, in turns with eager and with `torch.compile`'s default.

    python benchmarks/models.py cold warm race --out benchmarks/results/models

All steps need a GPU and `transformers`, and add to one file of results. Each runs in a process of its own.

    cold  time the first step of each compiler, from empty caches, which are then kept in OUT.runs
    warm  time it again in a new process, with those caches
    race  compare the results with float32 eager's, time the steps in turns, and profile them
"""

from __future__ import annotations

import argparse
import copy
import datetime
import json
import multiprocessing
import os
import shutil
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from table import captioned

NAMES = ("llama", "gpt2", "bert", "vit", "resnet50", "convnext")
COMPILERS = ("inductor", "faster", "all")
"""PyTorch's default, our default, and ours when it takes all that it can."""
ROUNDS, STEPS_A_ROUND = 7, 5


def _stepper(name: str, model, compiler: str | None, options: dict | None = None) -> Callable[[], list]:
    """Return a function that takes one step, and returns the output and any gradients."""
    import torch
    from real_models import MODELS

    case, run = MODELS[name], model
    batch = case.batch("cuda")
    batch = batch.to(next(model.parameters()).dtype) if batch.is_floating_point() else batch
    if compiler == "inductor":
        run = torch.compile(model)
    elif compiler:
        run = torch.compile(model, backend="loopwright", options={"take": compiler, **(options or {})})

    def step() -> list:
        with torch.set_grad_enabled(case.trains):
            output = run(batch)
        return [output.detach(), *(torch.autograd.grad(output, [*model.parameters()]) if case.trains else ())]

    return step


def first_step(name: str, compiler: str, options: dict) -> float:
    """Return the seconds of the first step. Ours include importing Loopwright."""
    import torch
    from real_models import MODELS

    model = MODELS[name].built("cuda")
    torch.cuda.synchronize()
    began = time.monotonic()
    _stepper(name, model, compiler, options)()
    torch.cuda.synchronize()
    return round(time.monotonic() - began, 1)


def _error(found: list, exact: list) -> float:
    gaps = sum(float((ours.float() - theirs).norm()) ** 2 for ours, theirs in zip(found, exact, strict=True))
    return (gaps / sum(float(theirs.norm()) ** 2 for theirs in exact)) ** 0.5


def _milliseconds(step: Callable) -> float:
    import torch

    torch.cuda.synchronize()
    began = time.perf_counter()
    for _ in range(STEPS_A_ROUND):
        step()
    torch.cuda.synchronize()
    return (time.perf_counter() - began) * 1e3 / STEPS_A_ROUND


def _profiled(step: Callable) -> dict[str, float]:
    """Return a step's peak memory, its device time, and the share of that in our kernels."""
    import torch

    torch.cuda.reset_peak_memory_stats()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step()
        torch.cuda.synchronize()
    times = {event.key: event.self_device_time_total for event in profile.key_averages()}
    ours = sum(us for name, us in times.items() if name.startswith(("kernel_", "cutlass_kernel_")))
    total = sum(times.values())
    return {"peak_mb": torch.cuda.max_memory_allocated() >> 20, "device_ms": total / 1e3, "share": ours / (total or 1)}


def race(name: str, compilers: list[str], options: dict) -> dict[str, dict]:
    import torch
    from real_models import MODELS

    torch.backends.cudnn.allow_tf32 = False
    model = MODELS[name].built("cuda")
    exact = _stepper(name, copy.deepcopy(model).float(), None)()
    torch.backends.cudnn.allow_tf32 = True
    steps = {"eager": _stepper(name, model, None), **{x: _stepper(name, model, x, options) for x in compilers}}
    found: dict[str, dict] = {}
    for label, step in steps.items():
        output, *gradients = step()
        found[label] = {"output_error": _error([output], exact[:1])}
        found[label] |= {"gradient_error": _error(gradients, exact[1:])} if gradients else {}
    del exact, output, gradients
    rounds = [{label: _milliseconds(step) for label, step in steps.items()} for _ in range(ROUNDS)]
    for label, step in steps.items():
        found[label] |= {"ms": statistics.median(times[label] for times in rounds), **_profiled(step)}
    return found


def setting() -> str:
    import torch
    import transformers

    versions = f"PyTorch {torch.__version__}, transformers {transformers.__version__}"
    return f"{torch.cuda.get_device_name()}, {versions}, {len(os.sched_getaffinity(0))} CPU cores"


def _apart(folder: Path, function: Callable, *arguments):
    """Call a function in a new process, whose caches all lie in one folder."""
    names = "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "LOOPWRIGHT_HOME", "CUPY_CACHE_DIR"
    os.environ |= {name: str(folder.resolve() / name.split("_")[0].lower()) for name in names}
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def markdown(report: dict) -> str:
    speeds, costs, ratios = [], [], {compiler: [] for compiler in COMPILERS[1:]}
    for name, case in report["cases"].items():
        for label, own in case.items():
            seconds = [own.get(step, "") for step in ("cold", "warm")]
            if "ms" not in own:
                continue
            speed, rival = case["inductor"]["ms"] / own["ms"], case["inductor"]
            ratios.get(label, []).append(speed)
            errors = [f"{own[x] / rival[x]:.2f}" if x in own else "" for x in ("output_error", "gradient_error")]
            memory = f"{own['peak_mb'] / rival['peak_mb']:.2f}"
            speeds.append(
                [f"{name}, {label}", f"{own['ms']:.2f}", f"{speed:.3f}", f"{own['share']:.0%}", memory, *errors]
            )
            costs += [[f"{name}, {label}", *seconds]] if any(seconds) else []
    means = ", ".join(f"{label} {statistics.geometric_mean(own):.3f}" for label, own in ratios.items() if own)
    head = ["model", "ms a step", "speed", "in our kernels", "peak memory", "output's error", "gradients' error"]
    caption = f"{report['setting']}, {report['date']}. Ratios are to Inductor. Speed in geometric mean: {means}."
    return "\n".join(
        [
            captioned(caption, [head, *speeds]),
            captioned("Seconds of the first step.", [["model", "cold", "warm"], *costs]),
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("steps", nargs="+", choices=("cold", "warm", "race"))
    parser.add_argument("--only", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--compilers", nargs="+", choices=COMPILERS, default=list(COMPILERS))
    parser.add_argument("--seconds", type=float, help="the backend's option, in the place of its default")
    parser.add_argument("--out", type=Path, default=Path("models"), help="the files' path, with no suffix")
    arguments = parser.parse_args()
    results, options = Path(f"{arguments.out}.json"), {"seconds": arguments.seconds} if arguments.seconds else {}
    report = json.loads(results.read_text()) if results.exists() else {"cases": {}}
    for name, step in ((name, step) for name in arguments.only for step in arguments.steps):
        case, runs = report["cases"].setdefault(name, {}), Path(f"{arguments.out}.runs", name)
        for compiler in arguments.compilers if step != "race" else ():
            if step == "cold":
                shutil.rmtree(runs / compiler, ignore_errors=True)
            case.setdefault(compiler, {})[step] = _apart(runs / compiler, first_step, name, compiler, options)
            results.write_text(json.dumps(report) + "\n")
            print(name, compiler, step, case[compiler][step], "s", flush=True)
        if step == "race":
            for folder in (runs / compiler for compiler in arguments.compilers if (runs / compiler).exists()):
                shutil.copytree(folder, runs / "together", dirs_exist_ok=True)
            for label, found in _apart(runs / "together", race, name, arguments.compilers, options).items():
                case.setdefault(label, {}).update(found)
            report |= {"setting": report.get("setting") or _apart(runs, setting), "date": str(datetime.date.today())}
            results.write_text(json.dumps(report) + "\n")
            Path(f"{arguments.out}.md").write_text(tables := markdown(report))
            print(tables, flush=True)


if __name__ == "__main__":
    main()
