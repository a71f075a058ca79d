"""Plot the sweep of row widths. Needs Matplotlib.

python benchmarks/run.py sum_sweep softmax_sweep --out sweep
python benchmarks/plot_sweep.py sweep.json sweep.svg
"""

import json
import sys
from pathlib import Path

from matplotlib import pyplot

RIVALS = {
    "loopwright": ("Loopwright", "#0072b2"),
    "compile": ("torch.compile", "#d55e00"),
    "eager": ("PyTorch eager", "#777"),
}


def main(results: str, picture: str) -> None:
    report = json.loads(Path(results).read_text())
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "loopwright"})
    figure, panels = pyplot.subplots(1, 2, figsize=(11, 4.5), sharey=True, layout="constrained")
    for kind, panel in zip(("sum", "softmax"), panels, strict=True):
        cases = {int(name.rpartition("_")[2]): case for name, case in report["cases"].items() if name.startswith(kind)}
        for label, (title, colour) in RIVALS.items():
            for parity, style in ((0, {"marker": "o"}), (1, {"marker": "x", "linestyle": "--"})):
                widths = sorted(width for width in cases if width % 2 == parity)
                speeds = [cases[width]["bytes"] / cases[width]["rivals"][label]["time_us"] / 1e3 for width in widths]
                legend = f"{title}, one wider" if parity else title
                panel.plot(widths, speeds, color=colour, label=legend, markersize=5, **style)
        panel.set_xscale("log", base=2)
        panel.set(title=f"{kind} of each row", xlabel="row width", ylim=(0, None))
        panel.grid(alpha=0.25)
    panels[0].set_ylabel("GB/s, of inputs and outputs once each")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    figure.suptitle(f"256 MiB of float32 on {report['card']}")
    figure.savefig(picture, metadata={"Date": None} if picture.endswith(".svg") else None)


if __name__ == "__main__":
    main(*sys.argv[1:])
