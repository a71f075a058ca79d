"""Run a campaign, or shrink the faults that one found.

PYTHONPATH=tests python -m fuzz --machine gpu --kernels 20000 --out found
PYTHONPATH=tests python -m fuzz --again found/faults.jsonl --shrink 60
PYTHONPATH=tests python -m fuzz --machine packer --kernels 20000 --out packed
PYTHONPATH=tests python -m fuzz --machine gpu --packs packed/pack.xz --out found
"""

import argparse
import datetime
import itertools
import json
import math
import os
import sys
import time
from pathlib import Path

from fuzz.campaign import ORIGINS, Campaign, Worker
from fuzz.cases import Case
from fuzz.families import FAMILIES
from fuzz.packs import Packing, Unpacking
from loopwright.codegen.cuda.nvrtc import compiler_version
from loopwright.measure.runtime.device import require_card


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--machine", choices=ORIGINS, default="emulator")
    parser.add_argument("--programs", choices=FAMILIES, default="general")
    parser.add_argument("--kernels", type=int, default=100, help="stop when this many different ones have passed")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="or after this long")
    parser.add_argument("--faults", type=int, default=50, help="or after this many")
    parser.add_argument("--seed", type=int, default=0, help="the first program's")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--shrink", type=float, default=60, metavar="SECONDS", help="the most for each fault")
    parser.add_argument("--again", type=Path, metavar="FILE", help="try only the cases of an earlier faults.jsonl")
    parser.add_argument("--packs", type=Path, nargs="+", help="run all the kernels that `--machine packer` wrote")
    parser.add_argument("--out", type=Path, default=Path("fuzzed"), help="gets counts.json and faults.jsonl")
    arguments = parser.parse_args()
    if arguments.packs and arguments.machine != "gpu":
        parser.error("packs hold machine code, so they need --machine gpu")
    return arguments


def campaign_of(arguments, on_fault):
    seeds = itertools.count(arguments.seed)
    if arguments.packs:
        return Unpacking(arguments.packs, on_fault)
    if arguments.machine == "packer":
        return Packing(arguments.out / "pack.xz", seeds, on_fault, arguments.programs)
    return Campaign(arguments.machine, seeds, on_fault, arguments.programs)


def main():
    arguments, faults, began = parse_arguments(), [], time.monotonic()
    earlier = arguments.again.read_text().splitlines() if arguments.again else None
    card = require_card().name if arguments.machine == "gpu" else None
    arguments.out.mkdir(parents=True, exist_ok=True)

    def on_fault(worker, case, verdict):
        faults.append(verdict.kind)
        if isinstance(case, Case):
            case, verdict = worker.shrink(case, verdict, arguments.shrink)
            with (arguments.out / "faults.jsonl").open("a") as file:
                file.write(case.to_json() + "\n")
        print(f"{case}\n=> {verdict.kind}: {verdict.detail}\n", flush=True)

    if earlier is not None:
        worker = Worker(arguments.machine)
        for case in map(Case.from_json, earlier):
            if (verdict := worker.examine(case)).is_fault:
                on_fault(worker, case, verdict)
        worker.close()
        print(f"{len(faults)} of {len(earlier)} still fail")
    else:
        campaign = campaign_of(arguments, on_fault)
        campaign.run(
            math.inf if arguments.packs else arguments.kernels, arguments.seconds, arguments.jobs, arguments.faults
        )
        report = {
            "machine": card or arguments.machine, "programs": arguments.programs, "date": str(datetime.date.today()),
            "compiler": compiler_version() if arguments.machine in ("gpu", "compiler", "packer") else None,
            "seeds": [min(campaign.seeds), max(campaign.seeds)], "seconds": round(time.monotonic() - began),
            "kernels": campaign.kernels, "faults": len(faults), "verdicts": dict(sorted(campaign.counts.items())),
            "kernels_with_step": dict(campaign.steps.most_common()),
        }  # fmt: skip
        (arguments.out / "counts.json").write_text(json.dumps(report, indent=1) + "\n")
        print(json.dumps(report))
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
