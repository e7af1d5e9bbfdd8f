"""The horizontal axis of a chart over time: batches or images, with the time of day beneath them."""

from collections.abc import Mapping
from datetime import datetime
from typing import NamedTuple

import numpy as np

LATEST = 32_503_680_000
"""The year 3000, in Unix seconds. A later time is a damaged cell."""


def local_time(seconds: float, pattern: str = "%Y-%m-%d %H:%M:%S %Z") -> str:
    """Unix seconds in this machine's time zone, or nothing if they are no time."""
    return datetime.fromtimestamp(seconds).astimezone().strftime(pattern) if 0 <= seconds < LATEST else ""


class Timeline(NamedTuple):
    end: int
    start: int = 0
    unit: str = "Batches"
    clock: Mapping[str, np.ndarray] | None = None
    """The columns `step` and `time`, for some of the steps. Runs of earlier releases have none."""

    @property
    def has_clock(self) -> bool:
        return self.clock is not None and "time" in self.clock

    def time_at(self, done: float) -> float:
        """When this many steps were done, in Unix seconds."""
        assert self.clock is not None
        known = np.isfinite(self.clock["time"])
        return float(np.interp(done, self.clock["step"][known] + 1, self.clock["time"][known]))

    def clock_text(self, done: float) -> str:
        return local_time(self.time_at(done), "%H:%M:%S" if self._day() else "%d %b %H:%M")

    @property
    def name(self) -> str:
        if not self.has_clock:
            return self.unit
        day = f" on {self._day()}" if self._day() else ""
        return f"{self.unit}, and the time{day} ({local_time(self.time_at(self.end), '%Z')})"

    def _day(self) -> str:
        """The date, if the whole timeline lies within one."""
        first, last = (local_time(self.time_at(done), "%d %b %Y") for done in (self.start, self.end))
        return first if first == last else ""
