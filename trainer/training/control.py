"""Lets a training be stopped, and go on later from a file of its state."""

import io
import math
import time
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from hopmill.errors import InputError
from hopmill.files import replacing
from hopmill.progress import say
from hopmill.stopping import uninterrupted

FORMAT_VERSION = 1

State = dict[str, Any]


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


def save_state(path: Path, state: State) -> None:
    """Only tensors and plain values, which load without running any pickled code."""
    content = io.BytesIO()  # Torch would hide a failed write behind an error of its own.
    torch.save({"format_version": FORMAT_VERSION, **state}, content)
    with replacing(path) as file:
        file.write(content.getbuffer())


def load_state(path: Path) -> State:
    try:
        # torch.load reads the zip without checking its checksums.
        with zipfile.ZipFile(path) as archive:
            if archive.testzip() is not None:
                raise zipfile.BadZipFile
        state: State = torch.load(path, map_location="cpu", weights_only=True)
        version = state.pop("format_version")
    except Exception as error:  # A damaged zip or pickle can raise anything.
        raise InputError(
            f"{path} is damaged, or is not a Hopmill checkpoint. Delete it and repeat "
            "the `trainer fit` that made it."
        ) from error
    if version > FORMAT_VERSION:
        raise InputError(f"{path} has a newer format, version {version}. Upgrade Hopmill.")
    return state
