"""WGSL tuned through wgpu, in turns with shaders written by hand.

    python benchmarks/export_wgsl.py --out benchmarks/results/export_wgsl.md

It runs on any adapter. Shares of the peak need the same card under CUDA too, since WebGPU reports no peaks.
"""

from __future__ import annotations

import argparse
import datetime
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

from table import captioned

import loopwright as lw
from loopwright.codegen.shaders import Binding, Dispatch, ShaderBuffer, Shaders
from loopwright.cost_model.roofline.bounds import bounds_us
from loopwright.ir.plan.nodes import Memory
from loopwright.measure.binaries.shader_binary import ShaderBinary, as_wgsl
from loopwright.measure.runtime.device import present_card
from loopwright.measure.webgpu.adapters import choose_adapter, import_wgpu
from loopwright.measure.webgpu.bench import ShaderBench
from loopwright.measure.webgpu.device import shared_device
from loopwright.measure.workers.processes import keeping_workers, leaving_the_cores_to_workers

CASES = ("sgemm_4096", "sgemm_1024", "row_sum")


def by_hand(
    pipeline: lw.Pipeline, element: str, threads: tuple[int, int], groups: tuple[int, int], body: str
) -> Shaders:
    """Wrap a shader's body, in which the inputs are `a` and `b`, the output is `c`, and `id` is the thread's index."""
    buffers = [ShaderBuffer(Memory.INPUT, spec.bytes) for spec in pipeline.inputs.values()]
    lines = [f"@group(0) @binding({n}) var<storage> {'ab'[n]}: array<{element}>;" for n in range(len(buffers))]
    lines += [
        f"@group(0) @binding({len(buffers)}) var<storage, read_write> c: array<{element}>;",
        f"@compute @workgroup_size{threads} fn main(@builtin(global_invocation_id) id: vec3u) {{ {body} }}",
    ]
    buffers.append(ShaderBuffer(Memory.OUTPUT, pipeline.output_specs[0].bytes))
    bindings = tuple(Binding(n, n, buffer.memory is Memory.OUTPUT) for n, buffer in enumerate(buffers))
    dispatch = Dispatch("main", (*groups, 1), threads[0] * threads[1], 0, bindings)
    return Shaders("\n".join(lines), tuple(buffers), (dispatch,))


def naive_product(pipeline: lw.Pipeline, size: int) -> Shaders:
    """A thread for each result, with neighbours along a row."""
    body = f"""
        var sum = 0.0;
        for (var k = 0u; k < {size}; k++) {{ sum += a[id.y * {size} + k] * b[k * {size} + id.x]; }}
        c[id.y * {size} + id.x] = sum;"""
    return by_hand(pipeline, "f32", (32, 8), (size // 32, size // 8), body)


def tiled_product(pipeline: lw.Pipeline, size: int) -> Shaders:
    """8×8 results in each thread's registers, unrolled, with loads of four and no workgroup memory."""
    row, tile = size // 4, [(i, j) for i in range(8) for j in range(2)]
    step = [f"let a{i} = a[(id.y * 8 + {i}) * {row} + k];" for i in range(8)]
    for n in range(4):
        step += [f"let b{n}{j} = b[(k * 4 + {n}) * {row} + id.x * 2 + {j}];" for j in range(2)]
        step += [f"s{i}{j} += a{i}[{n}] * b{n}{j};" for i, j in tile]
    lines = [f"var s{i}{j} = vec4f();" for i, j in tile]
    lines += [f"for (var k = 0u; k < {row}; k++) {{", *step, "}"]
    lines += [f"c[(id.y * 8 + {i}) * {row} + id.x * 2 + {j}] = s{i}{j};" for i, j in tile]
    return by_hand(pipeline, "vec4f", (16, 8), (size // 128, size // 64), "\n".join(lines))


def naive_row_sum(pipeline: lw.Pipeline, size: int) -> Shaders:
    """A thread for each row."""
    body = f"var sum = 0.0; for (var k = 0u; k < {size}; k++) {{ sum += a[id.x * {size} + k]; }} c[id.x] = sum;"
    return by_hand(pipeline, "f32", (64, 1), (size // 64, 1), body)


def rivals_of(pipeline: lw.Pipeline) -> dict[str, Shaders]:
    first, *others = pipeline.inputs.values()
    if not others:
        return {"naive": naive_row_sum(pipeline, first.shape[0])}
    return {"naive": naive_product(pipeline, first.shape[0]), "8×8 tiles": tiled_product(pipeline, first.shape[0])}


def race(pipeline: lw.Pipeline, rivals: dict[str, Shaders]) -> dict[str, float]:
    """Check and time the shaders with the search's own bench."""
    binaries = list(map(ShaderBinary, rivals.values()))
    with leaving_the_cores_to_workers(), closing(ShaderBench(pipeline, shared_device(choose_adapter()))) as bench:
        outcomes = dict(zip(rivals, bench.race(binaries), strict=True))
    for label, outcome in outcomes.items():
        if outcome.time_us is None:
            raise lw.Error(f"{label} is {outcome.status}: {outcome.message}")
    return {label: outcome.time_us for label, outcome in outcomes.items()}


def share_of_peak(pipeline: lw.Pipeline, time_us: float) -> str:
    card = present_card()
    if card is None or card.name != choose_adapter().device:
        return ""
    memory_us, arithmetic_us = bounds_us(pipeline, card.target)
    return f"{max(memory_us, arithmetic_us) / time_us:.1%} of {'memory' if memory_us > arithmetic_us else 'float32'}"


def run_case(name: str, targets: list[str], budget: int, store: Path) -> list[list[str]]:
    pipeline, rivals, notes = lw.workloads.get(name), {}, {}
    for target in targets:
        began, label = time.monotonic(), f"Loopwright, `{target}`"
        result = lw.tune(pipeline, target=target, budget=budget, store=store)
        if not result.measured:
            raise lw.Error("nothing was measured")
        rivals[label], notes[label] = (
            as_wgsl(result.schedule),
            f"{len(result.trials)} in {time.monotonic() - began:.0f} s",
        )
        print(name, target, notes[label], f"{result.time_us:.1f} us", dict(result.decisions), file=sys.stderr)
    times = race(pipeline, rivals | rivals_of(pipeline))
    return [
        [name, label, f"{us:,.1f}", share_of_peak(pipeline, us), f"{times['naive'] / us:.2f}", notes.get(label, "")]
        for label, us in times.items()
    ]


def markdown(rows: list[list[str]]) -> str:
    adapter, card = choose_adapter(), present_card()
    setting = f"{adapter.name}, driver {adapter.driver}, wgpu {import_wgpu().__version__}, {datetime.date.today()}."
    if card and card.name == adapter.device:
        target = card.target
        tflops = 2 * target.sms * target.float32_lanes * target.clock_mhz / 1e6
        setting += f" The peaks are {tflops:.1f} TFLOP/s and {target.bandwidth_gbs:,} GB/s."
    head = ["case", "shader", "median µs", "share of the peak", "speed over naive", "candidates"]
    return captioned(setting, [head, *rows])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=["sgemm_4096", "row_sum"], help=", ".join(CASES))
    parser.add_argument("--targets", default="webgpu", help="webgpu, browser, or both with a comma")
    parser.add_argument("--budget", type=int, default=64)
    parser.add_argument("--out", type=Path, help="for the table, which is written again after each case")
    arguments, rows = parser.parse_args(), []
    if unknown := set(arguments.cases).difference(CASES):
        parser.error(f"no such case: {', '.join(unknown)}")
    with tempfile.TemporaryDirectory() as scratch, keeping_workers():
        for name in arguments.cases:
            rows += run_case(name, arguments.targets.split(","), arguments.budget, Path(scratch, "records"))
            if arguments.out:
                arguments.out.parent.mkdir(parents=True, exist_ok=True)
                arguments.out.write_text(markdown(rows))
    print(markdown(rows))


if __name__ == "__main__":
    main()
