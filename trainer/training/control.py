"""Lets a training be stopped, and go on later from where it was."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from hopmill.progress import say
from hopmill.stopping import uninterrupted
from trainer.training.state_files import State, load_state, save_state


class OutOfTimeError(Exception):
    pass


@dataclass
class Control:
    """A learner that is done in moments may ignore it."""

    title: str  # For messages.
    resume_path: Path | None = None  # With none, nothing is saved.
    deadline: float = math.inf  # On the monotonic clock.
    resume_advice: str = ""
    _saved_at: float = field(default_factory=time.monotonic, init=False)

    def saved_state(self) -> State | None:
        """What an earlier command saved, if any did."""
        path = self.resume_path
        return load_state(path) if path and path.exists() else None

    def save(self, state: Callable[[], State], at_most_every_s: float = 0) -> None:
        if self.resume_path and time.monotonic() - self._saved_at >= at_most_every_s:
            with uninterrupted():
                save_state(self.resume_path, state())
            self._saved_at = time.monotonic()

    def check_deadline(self) -> None:
        if time.monotonic() >= self.deadline:
            raise OutOfTimeError

    @contextmanager
    def saving_if_stopped(self, state: Callable[[], State]) -> Iterator[None]:
        """By Ctrl-C, SIGTERM or the deadline."""
        self._saved_at = time.monotonic()
        try:
            yield
        except (KeyboardInterrupt, OutOfTimeError):
            if self.resume_path:
                self.save(state)
                say(f"{self.title}: saved a checkpoint. {self.resume_advice}".rstrip())
            raise
