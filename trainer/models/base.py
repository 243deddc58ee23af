"""What the training loop needs of a model."""

from abc import ABC, abstractmethod
from typing import ClassVar

import torch
from torch import Tensor, nn

from hopmill.bundle import Bundle, Manifest
from hopmill.wording import some
from trainer.batches import Batches, Inputs, Rows
from trainer.config import TrainSettings
from trainer.suiting import UnsuitableBundleError, column_differences

# LayerNorm cancels the scale of the map before it, so a small start costs nothing, and leaves less
# noise in the weights of features that few training nodes have.
INITIAL_SCALE = 0.1


class Model(nn.Module, ABC):
    """Maps a batch's inputs to logits, (batch, classes)."""

    bundle_kind: ClassVar[str]
    settings_type: ClassVar[type[TrainSettings]]
    input_settings: ClassVar[tuple[str, ...]]  # The pipeline's, that give its inputs their meaning.
    memory_settings: ClassVar[tuple[str, ...]]  # Those that a step's memory grows with.
    rows_interact: ClassVar[bool] = False  # A row's output depends on the others in its batch.
    # Fixed, so that a checkpoint gives the same scores wherever it is evaluated.
    inference_batch_size = 2048
    # Where each of its features is, in a bundle that has them in another order.
    column_order: list[int] | None = None
    classifier: nn.Module

    def __init__(self, settings: TrainSettings, manifest: Manifest) -> None:
        """Size the layers for the bundle that `manifest` describes."""
        super().__init__()
        self.register_buffer("_placed", torch.empty(0), persistent=False)

    @property
    def device(self) -> torch.device:
        return self.get_buffer("_placed").device

    @classmethod
    def memory_advice(cls, settings: TrainSettings, device: torch.device) -> str:
        first, *others = (
            key + (f" from {value:,}" if (value := getattr(settings, key)) else "")
            for key in cls.memory_settings
        )
        advice = f"Lower the setting {first}" + "".join(f", or {other}" for other in others) + "."
        if settings.loading == "device" or (settings.loading == "auto" and device.type != "cpu"):
            advice += " With loading=background, only a few batches are on the device at a time."
        return advice

    def forward(self, *inputs: Tensor) -> Tensor:
        logits: Tensor = self.classifier(self.embed(*inputs))
        return logits

    @abstractmethod
    def batches(self, bundle: Bundle, reused: Rows | None = None) -> Batches:
        """The source of its prepared inputs. `reused` are all that it will be asked for, often."""

    @abstractmethod
    def fit_scaling(self, bundle: Bundle, train_rows: Rows) -> None:
        """Measure the inputs' statistics. They are buffers, so the checkpoint keeps them."""

    @abstractmethod
    def prepare(self, *stored: Tensor) -> Inputs:
        """Scale a batch's inputs. With no weights and no randomness, its result can be kept."""

    @abstractmethod
    def embed(self, *inputs: Tensor) -> Tensor:
        """The classifier's input, (batch, width), from prepared inputs."""

    def suit(self, trained_on: Manifest, bundle: Bundle) -> None:
        """Match its inputs to another bundle's by name, or say why that cannot be done."""
        if differences := self.input_differences(trained_on, bundle.manifest):
            raise UnsuitableBundleError(bundle.path, differences)
        names = trained_on.feature_names
        places = {name: place for place, name in enumerate(bundle.manifest.feature_names)}
        is_same = names == bundle.manifest.feature_names
        self.column_order = None if is_same else [places[name] for name in names]

    def in_own_order(self, features: Tensor) -> Tensor:
        return features if self.column_order is None else features[..., self.column_order]

    def input_differences(self, trained_on: Manifest, offered: Manifest) -> list[str]:
        """Why the trained model cannot read the offered bundle. Empty when it can."""
        if offered.kind != trained_on.kind:
            return [f"it is a {offered.kind} bundle, not a {trained_on.kind} one"]
        differences = [
            f"{key} is {offered.settings[key]}, not {trained_on.settings[key]}"
            for key in self.input_settings
            if offered.settings[key] != trained_on.settings[key]
        ]
        for problem, names, others in (
            ("it lacks the features", trained_on.feature_names, set(offered.feature_names)),
            (
                "the model does not know the features",
                offered.feature_names,
                set(trained_on.feature_names),
            ),
        ):
            if odd := [repr(name) for name in names if name not in others]:
                differences.append(f"{problem} {some(odd)}")
        return differences + column_differences(trained_on, offered)
