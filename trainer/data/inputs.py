"""What a model reads of a bundle, apart from what it then computes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from hopmill.bundle import Bundle, Manifest
from hopmill.errors import InputError
from hopmill.wording import show
from trainer.data.batches import Loader
from trainer.data.label_units import LabelUnits
from trainer.data.matching import Names, column_differences, places_of, task_difference
from trainer.data.rows import Rows

MAX_SCORED_ROWS = 2048  # In one batch.
# Of one batch's inputs and widest layer. Loading ahead and scaling hold several times as much.
SCORED_BYTES = 1 << 25


class InputShape(NamedTuple):
    """A row is (length, width), and its label hops are (label_hops, label_width)."""

    width: int
    length: int = 1
    label_hops: int = 0
    label_width: int = 0

    @property
    def values(self) -> int:
        """In a row, with its label hops."""
        return self.length * self.width + self.label_hops * self.label_width

    def scoring_batch_size(self, hidden: int = 0) -> int:
        """It does not depend on the machine, so a checkpoint scores the same on any."""
        # One more row of label_width is for the outputs.
        values = self.length * (self.width + hidden) + (self.label_hops + 1) * self.label_width
        return min(max(SCORED_BYTES // (4 * values), 1), MAX_SCORED_ROWS)


class Inputs(nn.Module, ABC):
    """Loads and scales a bundle's rows, and those of any later bundle that matches it.

    It has no weights and draws no random numbers, so its batches can be kept and used again. It is
    a module because its statistics are buffers, which follow the device and go into checkpoints.
    """

    bundle_kind: ClassVar[str]
    pipeline_settings: ClassVar[tuple[str, ...]]  # Those that give its tensors their meaning.
    has_fixed_sizes: ClassVar[bool] = True  # Its tensors' sizes follow from a batch's rows alone.
    shape: InputShape

    def __init__(self, settings: Any, manifest: Manifest) -> None:
        super().__init__()
        self.settings, self.trained_on = settings, manifest
        self._feature_order: list[int] | None = None  # In a bundle that has another order.
        self._class_order: list[int] | None = None
        self.label_units = LabelUnits() if manifest.is_regression else None
        self.register_buffer("_placed", torch.empty(0), persistent=False)

    @property
    def device(self) -> torch.device:
        return self.get_buffer("_placed").device

    @property
    def hop_names(self) -> Sequence[str]:
        """Of the slices along axis 1 of its tensors, if they are hops."""
        return ()

    def fit(self, bundle: Bundle, train_rows: Rows) -> None:
        """Measure the statistics that it scales by."""
        if self.label_units is not None:
            self.label_units.fit(bundle.array("labels")[train_rows])
        self._fit_scaling(bundle, train_rows)

    @abstractmethod
    def _fit_scaling(self, bundle: Bundle, train_rows: Rows) -> None:
        """Those of a batch's tensors."""

    @abstractmethod
    def loader(self, bundle: Bundle, reused: Rows | None = None) -> Loader:
        """Give `reused` if only those rows will be asked for, and often: they may then be kept."""

    def batched_together(self, bundle: Bundle) -> dict[str, Rows]:
        """By split, the rows that must be scored together. Empty if a batch's rows are apart."""
        return {}

    def match(self, bundle: Bundle, advice: Callable[[], str]) -> None:
        """Find its columns in another bundle by name, or say why that bundle cannot be read."""
        if difference := task_difference(self.trained_on, bundle.manifest):
            raise InputError(f"{bundle.path} does not suit this model: {difference}.")
        if differences := "; ".join(self._differences(bundle.manifest)):
            raise InputError(f"{bundle.path} does not suit this model: {differences}. {advice()}")
        old, new = self.trained_on, bundle.manifest
        self._feature_order = _order(old.feature_names, new.feature_names)
        self._class_order = _order(old.classes, new.classes)

    def _in_training_order(self, features: Tensor) -> Tensor:
        return features if self._feature_order is None else features[..., self._feature_order]

    def _differences(self, offered: Manifest) -> list[str]:
        trained_on = self.trained_on
        if offered.kind != trained_on.kind:
            return [f"it is a {offered.kind} bundle, not a {trained_on.kind} one"]
        if offered.is_timed != trained_on.is_timed:
            return [f"its rows {'have' if offered.is_timed else 'lack'} times, unlike the model's"]
        for old, new in zip(trained_on.node_types[:1], offered.node_types[:1], strict=False):
            if old != new:
                return [f"its rows are nodes of the type {show(new)}, not {show(old)}"]
        settings = [
            f"{key} is {offered.settings[key]}, not {trained_on.settings[key]}"
            for key in self.pipeline_settings
            if offered.settings[key] != trained_on.settings[key]
        ]
        return settings + column_differences(trained_on, offered)


def _order(names: Names, offered: Names) -> list[int] | None:
    return None if names == offered else places_of(names, offered)
