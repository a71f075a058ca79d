"""Compiles each catalogue case for each architecture: its default schedule, and some random ones. It needs no GPU.

python benchmarks/architectures.py --samples 3
"""

from __future__ import annotations

import argparse
import sys

import loopwright as lw
from loopwright.ir.hardware.target import TARGETS, Target
from loopwright.measure.binaries.binary import compile_schedule


def failures(target: Target, samples: int) -> tuple[int, list[str]]:
    """Return how many distinct schedules were tried, and the error of each that did not compile."""
    tried, errors = 0, []
    for name in lw.workloads.names():
        space = lw.Space(lw.workloads.get(name), target)
        schedules = dict.fromkeys([space.default.schedule, *map(space.sample, range(samples))])
        tried += len(schedules)
        errors += [f"{name}: {built.error}" for built in map(compile_schedule, schedules) if built.binary is None]
    return tried, errors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=3)
    samples, failed = parser.parse_args().samples, False
    targets = {target.capability: target for target in reversed(TARGETS.values()) if target.is_cuda}
    for _, target in sorted(targets.items()):
        tried, errors = failures(target, samples)
        print(f"{target.architecture} ({target.name}): {tried - len(errors)} of {tried}", *errors, sep="\n", flush=True)
        failed |= bool(errors)
    sys.exit(failed)


if __name__ == "__main__":
    main()
