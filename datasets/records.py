"""A record: one schedule tried on one machine, with all that is needed to understand it alone."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeAlias

from loopwright.ir.schedule import Schedule
from loopwright.ir.version import VERSION
from loopwright.measure.outcome import Outcome

Choice: TypeAlias = bool | int | str


@dataclass(frozen=True)
class Setting:
    """Where a time was measured. A time is never reused in another setting."""

    card: str
    clock_mhz: int
    driver: str
    compiler: str
    loopwright: str = VERSION


@dataclass(frozen=True)
class Record:
    schedule: Schedule
    decisions: Mapping[str, Choice]
    code_hash: str
    """Of the machine code and its grids; where compiling failed, of the steps."""
    outcome: Outcome
    setting: Setting
    date: str
    registers: int | None = None
    spill_bytes: int | None = None
    shared_bytes: int | None = None
    race: str = ""
    """For a finalist's second timing: a hash that it shares with those whose turns it took."""
