"""`loopwright dataset`."""

from __future__ import annotations

from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from loopwright.cli import flags
from loopwright.cli.output import JsonFlag, print_json, print_table
from loopwright.support.errors import ArgumentError

if TYPE_CHECKING:
    from collections.abc import Sequence

    from loopwright.datasets.records.freshness import Verdict


def dataset(
    data: flags.Data = None,
    out: Annotated[Path | None, flags.path_option("Add them to this .parquet, .csv or .sqlite file.")] = None,
    features: Annotated[bool, typer.Option("--features", help="Add the cost model's features as columns.")] = False,
    source: Annotated[bool, typer.Option("--source", help="Add the CUDA text as a column.")] = False,
    split: Annotated[str | None, typer.Option(help="Add each record's side of this split as a column.")] = None,
    check: Annotated[str, typer.Option(help="Look for stale records: in a sample, in all, or none.")] = "sample",
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the table at --out.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Summarise measurements, say whether they are stale, and merge them into one file."""
    import pandas as pd

    from loopwright.cost_model.training.columns import extra_columns
    from loopwright.datasets.records import files, splits
    from loopwright.datasets.records.freshness import audit
    from loopwright.datasets.records.summary import summarise
    from loopwright.measure.workers.compilers import CompilerPool

    if check not in ("sample", "all", "none"):
        raise ArgumentError(f"--check is sample, all or none, not {check!r}")
    is_table = out is not None and files.format_of(out) != "store"
    if (features or source or split) and not is_table:
        raise ArgumentError(
            "--features, --source and --split add columns to a table; give --out FILE.parquet or FILE.csv"
        )
    records, extras = merged = files.read_with_extras(data or ())
    if out and (features or source or split) and not overwrite:
        files.check_mergeable(merged, out)
    with closing(CompilerPool()) as cores:
        if out:
            computed = {"split": splits.column(records, split)} if split else {}
            computed |= extra_columns(records, cores, with_features=features, with_source=source)
            # A column called `source` or `split` may well be the user's own, so a value there is never replaced.
            recomputed = [name for name in computed if name not in ("source", "split")]
            extras = extras.drop(columns=list(computed), errors="ignore").join(pd.DataFrame(computed))
            files.write(records, out, extras, recomputed=recomputed, overwrite=overwrite)
        verdicts = [] if check == "none" else audit(records, cores, every_record=check == "all")
    summary = summarise(records)
    if as_json:
        print_json({**summary, "freshness": list(map(_as_row, verdicts)), "out": out and str(out)})
        return
    _print(summary, verdicts)
    if out:
        print(f"wrote {out}")


def _as_row(verdict: Verdict) -> dict[str, Any]:
    row = {"kind": verdict.kind, "card": verdict.card, "state": verdict.state, "checked": verdict.checked}
    return {**row, "stale": len(verdict.stale), "retimed": verdict.retimed.pairs if verdict.retimed else 0}


def _print(summary: dict[str, Any], verdicts: Sequence[Verdict]) -> None:
    noise = summary["repeat_noise"]
    rows = [[name, f"{summary[name]:,}"] for name in ("records", "measurements", "workloads", "kinds")]
    for name in ("cards", "statuses", "origins"):
        rows.append([name, ", ".join(f"{key}: {count:,}" for key, count in summary[name].most_common())])
    if noise["pairs"]:
        gaps = f"median {noise['median']:.1%}, ninth decile {noise['ninth_decile']:.1%}"
        rows.append(["repeat noise", f"{gaps}, over {noise['pairs']} kernels timed twice"])
    doubtful = [_as_row(verdict) for verdict in verdicts if verdict.stale]
    if verdicts:
        rows.append(
            ["stale", f"{sum(row['stale'] for row in doubtful)} of {sum(v.checked for v in verdicts):,} checked"]
        )
    print_table("dataset", ["", ""], rows)
    families = [{"family": name, **counts} for name, counts in summary["families"].items()]
    sections = {"families": families, "whole spaces": summary["spaces"], "anchors": summary["anchors"]}
    for title, section in {**sections, "kinds with stale records": doubtful}.items():
        if section:
            print_table(title, list(section[0]), (list(row.values()) for row in section))
