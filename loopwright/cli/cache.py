"""`loopwright cache`."""

from __future__ import annotations

from typing import Annotated

import typer

from loopwright.cli.output import JsonFlag, print_json, print_table
from loopwright.support.errors import StoreError


def cache(
    clear: Annotated[bool, typer.Option("--clear", help="Empty the caches. Measured records are kept.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Show the caches' sizes and limits, or empty them."""
    from loopwright.datasets.records.store import default_store_path
    from loopwright.support.file_cache import CACHES, cache_folder, home

    rows, table, freed = [], [], 0
    for name, (_, about) in CACHES.items():
        folder = cache_folder(name)
        if clear:
            before = folder.entries()
            folder.clear()
            if stuck := set(before) & set(folder.entries()):
                raise StoreError(f"cannot clear {folder.path}: {len(stuck):,} of its files cannot be deleted")
            freed += sum(entry.bytes for entry in before)
        entries = folder.entries()
        size = sum(entry.bytes for entry in entries)
        rows.append({"name": name, "entries": len(entries), "bytes": size, "limit_bytes": folder.limit_bytes})
        table.append([name, f"{len(entries):,}", _megabytes(size), _megabytes(folder.limit_bytes), about])
    if as_json:
        print_json({"folder": str(home()), "caches": rows, "freed_bytes": freed, "store": str(default_store_path())})
        return
    print(f"freed {_megabytes(freed)} in {home()}" if clear else f"in {home()}")
    print_table("caches", ["name", "entries", "size", "limit", "holds"], table)
    print(f"The store {default_store_path()} holds measurements. It is not a cache, and is never cleared.")


def _megabytes(size: int) -> str:
    return f"{size / 1e6:,.1f} MB"
