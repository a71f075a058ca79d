"""`loopwright report`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from loopwright.cli import flags
from loopwright.cli.output import JsonFlag, print_json
from loopwright.support.errors import ArgumentError


def report(
    source: Annotated[Path, flags.path_argument("The --out folder of `tune` or `compare`, or the JSON file in it.")],
    out: Annotated[Path | None, flags.path_option("The page: by default report.html, beside its source.")] = None,
    overwrite: flags.Overwrite = False,
    as_json: JsonFlag = False,
) -> None:
    """Write one self-contained HTML page for a tuning run or a comparison."""
    import loopwright as lw
    from loopwright.reports import documents

    document = documents.find(source)
    page = out or document.parent
    page = page / "report.html" if page.is_dir() else page
    if page.exists() and document.exists() and page.samefile(document):
        raise ArgumentError(f"--out {page} would replace the run itself")
    lw.report(document, page, overwrite=overwrite)
    if as_json:
        print_json({"page": str(page)})
    else:
        print(page)
