"""A training's state: its weights, its files, and the control that stops and resumes it."""

import io
import math
import time
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from hopmill.errors import InputError
from hopmill.files import replacing
from hopmill.progress import say
from hopmill.stopping import uninterrupted
from trainer.training.forecast import Forecast

FORMAT_VERSION = 1

State = dict[str, Any]  # Tensors and plain values, which load without running any pickled code.
Weights = dict[str, Tensor]


class OutOfTimeError(Exception):
    pass


@dataclass
class Control:
    """A learner that is done in moments may ignore it."""

    title: str  # For messages.
    resume_path: Path | None = None  # With none, nothing is saved.
    deadline: float = math.inf  # On the monotonic clock. After it, `fit` raises OutOfTimeError.
    resume_advice: str = ""
    finish_by: float = math.inf  # On that clock too. After it, `fit` ends with the best so far.
    forecast: Forecast = field(default_factory=Forecast)  # Of the whole command.
    remarks: set[str] = field(default_factory=set)  # Those that `once` has let through.
    _saved_at: float = field(default_factory=time.monotonic, init=False)

    def within(self, share: float) -> Self:
        """With only this share of the time that is left."""
        now = time.monotonic()
        return replace(self, finish_by=now + share * (self.finish_by - now))

    def part(self, name: str) -> Self:
        """For a training within this one, with a file of its own."""
        path = self.resume_path
        path = path and path.with_stem(f"{path.stem}-{name.replace(' ', '-')}")
        return replace(self, title=f"{self.title}, {name}", resume_path=path)

    def once(self, remark: str) -> str:
        """The remark, or nothing if a training that shares these `remarks` has made it already."""
        is_new = remark not in self.remarks
        self.remarks.add(remark)
        return remark if is_new else ""

    def check_deadline(self) -> None:
        if time.monotonic() >= self.deadline:
            raise OutOfTimeError

    def is_time_up(self) -> bool:
        return time.monotonic() >= self.finish_by

    def forget(self) -> None:
        """Delete what it and its parts have saved."""
        if path := self.resume_path:
            for saved in (*path.parent.glob(f"{path.stem}-*{path.suffix}"), path):
                saved.unlink(missing_ok=True)

    def saved(self) -> State:
        """By an earlier command. It is empty if there was none."""
        return load_state(path) if (path := self.resume_path) and path.exists() else {}

    @contextmanager
    def resuming(self, state: Callable[[], State], load: Callable[[State], None]) -> Iterator[None]:
        """Loads what an earlier command saved, and saves on Ctrl-C, SIGTERM or the deadline."""
        if saved := self.saved():
            load(saved)
        self._saved_at = time.monotonic()
        try:
            yield
        except (KeyboardInterrupt, OutOfTimeError):
            if self.resume_path:
                self.save(state)
                say(f"{self.title}: saved a checkpoint. {self.resume_advice}".rstrip())
            raise

    def save(self, state: Callable[[], State], at_most_every_s: float = 0) -> None:
        if self.resume_path and time.monotonic() - self._saved_at >= at_most_every_s:
            with uninterrupted():
                save_state(self.resume_path, state())
            self._saved_at = time.monotonic()


def on_cpu(weights: Weights) -> Weights:
    return {name: tensor.to("cpu", copy=True) for name, tensor in weights.items()}


def prefixed(name: str, weights: Weights) -> Weights:
    return {f"{name}/{key}": tensor for key, tensor in weights.items()}


def under(name: str, weights: Weights) -> Weights:
    """Undoes `prefixed`."""
    prefix = f"{name}/"
    return {key.removeprefix(prefix): x for key, x in weights.items() if key.startswith(prefix)}


def load_from(state: Weights, module: torch.nn.Module) -> None:
    """Give the module its own entries of a state that may hold others."""
    module.load_state_dict({name: state[name] for name in module.state_dict()})


def save_state(path: Path, state: State) -> None:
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
