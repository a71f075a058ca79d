"""A benchmark's results as the Markdown table that the docs show."""

from __future__ import annotations

PEERS = {"eager": "PyTorch eager", "compile": "`torch.compile`", "tuned": "with max-autotune"}


def markdown(report: dict) -> str:
    lines = [
        f"{report['card']}, driver {report['driver']}, {report['compiler']}, PyTorch {report['torch']}, "
        f"{report['cpus']} CPU cores, {report['date']}. Median microseconds.",
        "",
        f"| case | Loopwright | {' | '.join(PEERS.values())} | speed over the best peer | tuning, s |",
        "|---|" + "--:|" * (len(PEERS) + 3),
    ]
    for name, case in report["cases"].items():
        times = {label: rival["time_us"] for label, rival in case["rivals"].items()}
        ours = times.pop("loopwright")
        cells = [f"{ours:,.1f}", *(f"{times[peer]:,.1f}" if peer in times else "" for peer in PEERS)]
        ratio = min(times.values()) / ours
        lines.append(f"| {name} | {' | '.join(cells)} | **{ratio:.3f}** | {case['tuning_seconds']:.0f} |")
    return "\n".join(lines) + "\n"
