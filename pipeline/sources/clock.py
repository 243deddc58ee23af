"""What a graph's times are. Each is a float64: microseconds since 1970, or the number as given."""

import re
from dataclasses import dataclass

import numpy as np

SECOND = 1e6
DAY = 86_400 * SECOND
DAYS_IN = {"d": 1.0, "h": 1 / 24, "min": 1 / 1440, "s": 1 / 86_400}  # The longest first.
DURATION = re.compile(rf"(\d+\.?\d*(?:e[+-]?\d+)?) ?({'|'.join(DAYS_IN)})?")
LARGEST_TIME = 1e30
TIMELESS = -1e300  # The time of an edge whose relation has none. It precedes all others.


@dataclass(frozen=True)
class Clock:
    """A duration is in days where the times are dates, and otherwise in the times' own unit."""

    is_dated: bool
    is_zoned: bool = False  # The times are then in UTC.
    zone: str | None = None  # Of those that are written without one.

    @property
    def unit(self) -> float:
        """The difference of two times that are a duration of 1 apart."""
        return DAY if self.is_dated else 1.0

    def show(self, time: float) -> str:
        if not self.is_dated:
            return f"{time:.15g}"
        text = np.datetime_as_string(np.datetime64(int(time), "us"), unit="auto")
        return f"{text} UTC" if self.is_zoned else str(text)

    def rounded(self, duration: float) -> float:
        """To one digit, in the unit that it is shown in."""
        size = DAYS_IN[self._unit_for(duration)] if self.is_dated else 1.0
        return float(f"{duration / size:.0e}") * size

    def show_duration(self, duration: float) -> str:
        if not self.is_dated:
            return f"{duration:.12g}"
        whole = (u for u, size in DAYS_IN.items() if round(duration / size, 9).is_integer())
        unit = next(whole, "s") if duration >= DAYS_IN["s"] else "s"
        return f"{duration / DAYS_IN[unit]:.12g}{unit}"

    def parse_duration(self, text: str) -> float | None:
        """Of text that matches DURATION. None if it has a unit, and the times are plain numbers."""
        match = DURATION.fullmatch(text)
        assert match is not None
        return (
            None if match[2] and not self.is_dated else float(match[1]) * DAYS_IN[match[2] or "d"]
        )

    @staticmethod
    def _unit_for(days: float) -> str:
        """The longest of which this is about one or more."""
        return next((unit for unit, size in DAYS_IN.items() if days >= 0.95 * size), "s")
