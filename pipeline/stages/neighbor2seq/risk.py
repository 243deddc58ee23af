"""When a hop that stays in memory is stored too: once a kill would otherwise lose too much."""

from dataclasses import dataclass

MOST_SHARE = 0.2  # Of a short stage.
LEAST_SECONDS = 15.0  # Storing a quicker hop would cost a good part of what it could save.
SLOW_PACE = 3.0  # Until a hop has been timed, the machine is taken to be so many times slower.


@dataclass
class Risk:
    most_seconds: float
    stage_core_seconds: float  # As forecast.
    cores: int
    pace: float = SLOW_PACE  # The time that a hop takes, over its forecast.

    def seconds(self, core_seconds: float) -> float:
        """By the clock, for work with this forecast."""
        return self.pace * core_seconds / self.cores

    def note(self, core_seconds: float, seconds: float) -> None:
        self.pace = seconds * self.cores / core_seconds

    def is_too_much(self, unsaved_seconds: float) -> bool:
        share_seconds = MOST_SHARE * self.seconds(self.stage_core_seconds)
        return unsaved_seconds >= min(self.most_seconds, max(share_seconds, LEAST_SECONDS))
