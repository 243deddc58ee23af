"""A trained model on disk: tensors and plain values, so it loads with `weights_only=True`."""

import io
import zipfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import torch

from hopmill.bundle import Bundle, Manifest
from hopmill.errors import InputError
from hopmill.files import replacing
from trainer.config import Loading
from trainer.models import MODELS
from trainer.models.base import Model
from trainer.runs import Run
from trainer.suiting import UnsuitableBundleError, like_advice

FORMAT_VERSION = 1


def save_state(path: Path, state: dict[str, Any]) -> None:
    content = io.BytesIO()  # Torch would hide a failed write behind an error of its own.
    torch.save({"format_version": FORMAT_VERSION, **state}, content)
    with replacing(path) as file:
        file.write(content.getbuffer())


def load_state(path: Path) -> dict[str, Any]:
    try:
        # torch.load reads the zip without checking its checksums.
        with zipfile.ZipFile(path) as archive:
            if archive.testzip() is not None:
                raise zipfile.BadZipFile
        state: dict[str, Any] = torch.load(path, map_location="cpu", weights_only=True)
        version = state.pop("format_version")
    except Exception as error:  # A damaged zip or pickle can raise anything.
        raise InputError(
            f"{path} is damaged, or is not a Hopmill checkpoint. Delete it and repeat "
            "the `trainer fit` that made it."
        ) from error
    if version > FORMAT_VERSION:
        raise InputError(f"{path} has a newer format, version {version}. Upgrade Hopmill.")
    return state


@dataclass(frozen=True)
class Checkpoint:
    model: str
    settings: dict[str, Any]
    manifest: dict[str, Any]  # Of the bundle it was trained on.
    weights: dict[str, torch.Tensor]
    threshold: float  # The margin above which a class is predicted, unless there are several.
    seed: int
    valid: float
    best_epoch: int
    epochs: int
    path: Path | None = field(default=None, compare=False)  # Where it was loaded from.

    def save(self, path: Path) -> None:
        save_state(path, {key: value for key, value in vars(self).items() if key != "path"})

    @classmethod
    def load(cls, path: Path) -> Self:
        return cls(**load_state(path), path=path)

    @property
    def trained_on(self) -> Manifest:
        return Manifest.model_validate(self.manifest)

    def restore(self, bundle: Bundle, device: torch.device, loading: Loading = "auto") -> Model:
        """The model, once it is clear that `bundle` holds the inputs it learned from."""
        model_type, trained_on = MODELS[self.model], self.trained_on
        model = model_type(model_type.settings_type(**self.settings, loading=loading), trained_on)
        model.load_state_dict(self.weights)
        try:
            model.suit(trained_on, bundle)
        except UnsuitableBundleError as error:
            run = Run(self.path.parents[1]) if self.path else None
            if run is None or not run.exists():
                raise
            raise InputError(f"{error.problem} {like_advice(run, trained_on, bundle)}") from error
        return model.to(device)
