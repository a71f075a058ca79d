"""What each format's writer is given."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from loopwright.ir.schedule.schedule import Schedule
from loopwright.support.errors import ExportError


class Measurement(NamedTuple):
    card: str
    time_us: float


@dataclass(frozen=True)
class Request:
    schedule: Schedule
    name: str
    """What to call the function and its files. It may be any text."""
    measurement: Measurement | None = None
    """The time of Loopwright's own kernel, which may differ from that of the export under another compiler."""
    store: Path | None = None

    def require_rounded_arrays(self, format_name: str) -> None:
        """Refuse a kernel of a longer pipeline that shares unrounded values with others, if a format lacks them."""
        if self.schedule.pipeline.has_unrounded_arrays:
            raise ExportError(
                f"the {format_name} format cannot express a kernel that was cut out of a longer pipeline and holds "
                "narrow floats unrounded; export the whole pipeline"
            )

    @property
    def provenance(self) -> str:
        """A sentence on where the schedule was measured.

        It contains a card's or a target's name, which may be any text.
        """
        if self.measurement is None:
            return f"Scheduled for {self.schedule.target.name}. No measurement of it is known."
        where = " at the largest sizes that were timed" if self.schedule.pipeline.is_ranged else ""
        return f"In Loopwright, this schedule took {self.measurement.time_us:.1f} us on {self.measurement.card}{where}."
