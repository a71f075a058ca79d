"""The command line. Commands import what they need when they run, so that `--help` answers at once."""

from __future__ import annotations

import errno
import io
import os
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated, Final, NoReturn

import typer

from loopwright.cli import (
    cache,
    collect,
    compare,
    dataset,
    doctor,
    evaluate,
    export,
    listing,
    profile,
    report,
    show,
    train,
    tune,
)
from loopwright.cli.interruption import stopping_on_signals
from loopwright.support.errors import Error
from loopwright.support.version import VERSION

_NO_ROOM: Final = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)

# Help is plain text, because importing Rich to draw it would double the time that it takes.
app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
_COMMANDS: Final[dict[str, Callable[..., None]]] = {
    "tune": tune.tune,
    "show": show.show,
    "export": export.export,
    "collect": collect.collect,
    "dataset": dataset.dataset,
    "train": train.train,
    "evaluate": evaluate.evaluate,
    "compare": compare.compare,
    "report": report.report,
    "profile": profile.profile,
    "list": listing.listing,
    "cache": cache.cache,
    "doctor": doctor.doctor,
}
for _name, _command in _COMMANDS.items():
    app.command(_name, short_help=(_command.__doc__ or "").partition("\n")[0])(_command)  # or it would be cut short


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"loopwright {VERSION}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """From a NumPy function to a tuned, checked CUDA kernel."""


def main() -> None:
    warnings.formatwarning = lambda message, *_: f"warning: {message}\n"
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name, or "µs", may not exist in the terminal's encoding
    try:
        with stopping_on_signals():
            _run()
    except Error as error:
        _fail(str(error), *getattr(error, "__notes__", ()))
    except OSError as error:  # standard output, or a temporary file
        if error.errno not in _NO_ROOM:
            raise
        sys.stdout = open(os.devnull, "w")  # noqa: SIM115  # or Python would try to flush it again as it ends
        _fail(f"cannot write {error.filename or 'the output or a temporary file'}: {error.strerror}")


def _run() -> None:
    try:
        app(prog_name="loopwright")
    finally:
        with suppress(BrokenPipeError):
            print(end="", flush=True)


def _fail(message: str, *notes: str) -> NoReturn:
    print(f"error: {message}", *notes, sep="\n", file=sys.stderr)
    sys.exit(2)
