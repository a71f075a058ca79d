"""A benchmark's results as the Markdown table that the docs show."""

from __future__ import annotations

import math
import statistics

PEERS = {"eager": "PyTorch eager", "compile": "`torch.compile`", "tuned": "with max-autotune"}
RIVALS = {
    "cudnn": "cuDNN",
    "flash2": "FlashAttention-2",
    "flex": "FlexAttention",
    "cublas": "cuBLAS",
    "unquantised": "bfloat16 weights",
    "grouped": "`_grouped_mm`",
}
"""The library kernels that only some cases have. They count as peers, and share one column."""


def times_of(case: dict) -> dict[str, float]:
    return {label: rival["time_us"] for label, rival in case["rivals"].items()}


def best_peer(case: dict) -> dict:
    peers = (result for label, result in case["rivals"].items() if label in PEERS or label in RIVALS)
    return min(peers, key=lambda result: result["time_us"])


def speed_over_peers(case: dict) -> float:
    return best_peer(case)["time_us"] / times_of(case)["loopwright"]


def rivals_cell(case: dict) -> str:
    """List the time of each of the case's rivals, and those that could not run."""
    timed = [f"{RIVALS[label]} {us:,.1f}" for label, us in times_of(case).items() if label in RIVALS]
    return "; ".join([*timed, *(f"{RIVALS[label]} failed" for label in case.get("failed_rivals", ()))])


def floors_us(cases: dict[str, dict]) -> dict[str, float]:
    """Return the time to move each memory-bound case's inputs and outputs once.

    That is a copy's time or, for a small output, the time at the best bandwidth that any kernel reached.
    """
    bound = {name: case for name, case in cases.items() if case["has_floor"]}
    reading = [case for case in bound.values() if "copy" not in case["rivals"]]
    best = max((case["bytes"] / min(times_of(case).values()) for case in reading), default=None)
    return {name: times_of(case).get("copy") or case["bytes"] / best for name, case in bound.items()}


def error_over_peers(case: dict) -> str:
    """Return our error against float64, divided by that of the fastest peer."""
    ours, theirs = case["rivals"]["loopwright"]["error"], best_peer(case)["error"]
    if not math.isfinite(ours + theirs):
        return "no finite result"
    return f"{ours / theirs:.2f}" if theirs else f"{ours:.0e} over 0" if ours else "both exact"


def markdown(report: dict) -> str:
    from cases import SKEWED  # which imports Loopwright, and models.py times that import

    cases, floors = report["cases"], floors_us(report["cases"])
    times = {name: times_of(case) for name, case in cases.items()}
    columns = {"case": {name: name for name in cases}}
    for label, title in {"loopwright": "Loopwright", **PEERS}.items():
        columns[title] = {name: f"{us[label]:,.1f}" for name, us in times.items() if label in us}
    columns["rivals"] = {name: cell for name, case in cases.items() if (cell := rivals_cell(case))}
    speeds = {name: speed_over_peers(case) for name, case in cases.items()}
    gaps = {name: times[name]["loopwright"] / us for name, us in floors.items()}
    distinct = [speeds[name] for name in cases if name not in SKEWED.values()]
    if len(floors) > 1:
        mean = f"geometric mean of {len(floors)} with floors"
        columns["case"][mean], speeds[mean] = mean, statistics.geometric_mean(speeds[name] for name in floors)
        gaps[mean] = statistics.geometric_mean(gaps.values())
    if len(distinct) > 1:
        for word, average in (("geometric mean", statistics.geometric_mean), ("median", statistics.median)):
            row = f"{word} of all {len(distinct)}"
            columns["case"][row], speeds[row] = row, average(distinct)
    columns["speed over the best peer"] = {name: f"**{speed:.3f}**" for name, speed in speeds.items()}
    columns["floor"] = {name: f"{us:.1f}" for name, us in floors.items()}
    columns["time over the floor"] = {name: f"{gap:.3f}" for name, gap in gaps.items()}
    columns["error over the peer's"] = {name: error_over_peers(c) for name, c in cases.items() if name not in floors}
    columns["same bits"] = {name: ", ".join(case["repeatable"]) for name, case in cases.items() if "repeatable" in case}
    columns["measurements"] = {name: str(case["measurements"]) for name, case in cases.items()}
    columns["tuning, s"] = {name: f"{case['tuning_seconds']:.0f}" for name, case in cases.items()}
    columns = {title: cells for title, cells in columns.items() if cells}
    rows = [list(columns), *([cells.get(name, "") for cells in columns.values()] for name in columns["case"])]
    return captioned(setting(report), rows)


def captioned(caption: str, rows: list[list]) -> str:
    """Return a Markdown table under a caption.

    The first row is the head, and all columns but the first hold numbers.
    """
    head, *body = (f"| {' | '.join(map(str, row))} |" for row in rows)
    return "\n".join([caption, "", head, "|---|" + "--:|" * (len(rows[0]) - 1), *body, ""])


def setting(report: dict) -> str:
    return (
        f"{report['card']}, driver {report['driver']}, {report['compiler']}, PyTorch {report['torch']}, "
        f"{report['cpus']} CPU cores, {report['date']}. Median microseconds."
    )
