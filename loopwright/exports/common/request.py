"""What each format's writer is given."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from loopwright.ir.schedule.schedule import Schedule


class Measurement(NamedTuple):
    card: str
    time_us: float


@dataclass(frozen=True)
class Request:
    schedule: Schedule
    name: str
    """What to call the function and its files. It may be any text."""
    measurement: Measurement | None = None
    """Of Loopwright's own kernel, and not of what another compiler makes of the export."""
    store: Path | None = None

    @property
    def provenance(self) -> str:
        """It holds the card's and the target's names, which may be any text."""
        if self.measurement is None:
            return f"Scheduled for {self.schedule.target.name}. No measurement of it is known."
        return f"In Loopwright, this schedule took {self.measurement.time_us:.1f} us on {self.measurement.card}."
