"""SIGINT, SIGTERM and SIGHUP all end a command as Ctrl-C does, so that it can save what it has."""

from __future__ import annotations

import math
import signal
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Final

INTERRUPTED: Final = 128 + signal.SIGINT
"""The shell's exit status for Ctrl-C."""
ECHO_SECONDS: Final = 1.0
"""A signal that follows another this soon is ignored.

`timeout` signals a command and then its process group, and the second signal must not interrupt the clean-up.
"""


@contextmanager
def stopping_on_signals() -> Iterator[None]:
    """Turn the signals into `KeyboardInterrupt`, and make the exit status 128 plus the number of the one that came."""
    status, last = INTERRUPTED, -math.inf

    def stop(number: int, _: object) -> None:
        nonlocal status, last
        if time.monotonic() > last + ECHO_SECONDS:
            status, last = 128 + number, time.monotonic()
            raise KeyboardInterrupt

    with ExitStack() as stack:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:  # as under `nohup`
                stack.callback(signal.signal, number, signal.signal(number, stop))
        try:
            yield
        except SystemExit as ending:
            raise SystemExit(status if ending.code == INTERRUPTED else ending.code) from None
