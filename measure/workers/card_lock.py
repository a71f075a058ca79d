"""Turns on a card among one user's processes, so that the work of one is not in the times that another stores."""

from __future__ import annotations

from contextlib import ExitStack, suppress
from typing import Final

from loopwright.measure.runtime.device import Card
from loopwright.support.file_cache import digest, home

MOST_WAIT_SECONDS: Final = 120.0
"""After this long a process goes ahead, since the one whose turn it is may have been suspended."""
POLL_SECONDS: Final = 0.002


def take_turn(card: Card) -> ExitStack:
    """Wait for the card, and return what ends the turn when it is closed, by any thread.

    Where files cannot be locked there are no turns.
    """
    import filelock  # it is slow to import, and workers never need it

    turn = ExitStack()
    lock = filelock.FileLock(home() / "locks" / f"card-{digest(card.uuid)}", MOST_WAIT_SECONDS, thread_local=False)
    with suppress(OSError, NotImplementedError):  # the first includes the end of the wait
        turn.enter_context(lock.acquire(poll_interval=POLL_SECONDS))
    return turn
