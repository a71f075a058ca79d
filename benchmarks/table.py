"""A benchmark's results as the Markdown table that the docs show."""

from __future__ import annotations

import statistics

PEERS = {"eager": "PyTorch eager", "compile": "`torch.compile`", "tuned": "with max-autotune"}


def times_of(case: dict) -> dict[str, float]:
    return {label: rival["time_us"] for label, rival in case["rivals"].items()}


def speed_over_peers(case: dict) -> float:
    times = times_of(case)
    return min(times[peer] for peer in PEERS if peer in times) / times["loopwright"]


def floors_us(cases: dict[str, dict]) -> dict[str, float]:
    """Inputs and outputs, once each: at a copy's speed or, for a small output, at the best that any kernel reached."""
    bound = {name: case for name, case in cases.items() if case["has_floor"]}
    reading = [case for case in bound.values() if "copy" not in case["rivals"]]
    best = max((case["bytes"] / min(times_of(case).values()) for case in reading), default=None)
    return {name: times_of(case).get("copy") or case["bytes"] / best for name, case in bound.items()}


def markdown(report: dict) -> str:
    cases, floors = report["cases"], floors_us(report["cases"])
    lines = [
        f"{report['card']}, driver {report['driver']}, {report['compiler']}, PyTorch {report['torch']}, "
        f"{report['cpus']} CPU cores, {report['date']}. Median microseconds.",
        "",
        f"| case | Loopwright | {' | '.join(PEERS.values())} | speed over the best peer |"
        + " floor | time over the floor |" * bool(floors)
        + " measurements | tuning, s |",
        "|---|" + "--:|" * (len(PEERS) + 4 + 2 * bool(floors)),
    ]
    for name, case in cases.items():
        times = times_of(case)
        cells = [f"{times[label]:,.1f}" if label in times else "" for label in ("loopwright", *PEERS)]
        cells.append(f"**{speed_over_peers(case):.3f}**")
        if floors:
            cells += (
                [f"{floors[name]:.1f}", f"{times['loopwright'] / floors[name]:.3f}"] if name in floors else [""] * 2
            )
        lines.append(f"| {name} | {' | '.join(cells)} | {case['measurements']} | {case['tuning_seconds']:.0f} |")
    if len(floors) > 1:
        speed = statistics.geometric_mean(speed_over_peers(cases[name]) for name in floors)
        gap = statistics.geometric_mean(times_of(cases[name])["loopwright"] / us for name, us in floors.items())
        lines.append(f"| geometric mean of {len(floors)} with floors | | | | | **{speed:.3f}** | | {gap:.3f} | | |")
    return "\n".join(lines) + "\n"
