"""The settings that every model has, and those of the torch loop."""

import math
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

import torch
from pydantic import Field, model_validator

from hopmill.bundle import Manifest
from hopmill.settings import Settings
from trainer.devices import Loading

MIN_BATCH_SIZE = 64  # Below this many rows, a step's fixed cost outweighs its arithmetic.
MAX_BATCH_SIZE = 8192
LEAST_MIXED_BATCH = 512  # On a CPU, converting the weights costs a smaller one most of its gain.
PATIENCE_STEPS = 400
MIN_PATIENCE = 8
MAX_PATIENCE = 60

Defaults = dict[str, Any]


class Range(NamedTuple):
    """The values that `trainer tune` may try. They are whole numbers if both ends are."""

    low: float
    high: float
    is_log: bool = False


SearchSpace = dict[str, Range | Sequence[Any]]


class ModelSettings(Settings):
    """What every model has, however it learns."""

    MEMORY_SETTINGS: ClassVar[tuple[str, ...]] = ()  # Those that training's memory grows with.
    DEFAULTS: ClassVar[Defaults] = {}  # This model's own, for settings that it inherits.

    metric: str | None = Field(
        None, description="The validation score to go by. Unset: accuracy, roc_auc, micro_f1 or r2."
    )
    threshold: Annotated[float, Field(gt=0, lt=1)] | Literal["validation"] = Field(
        "validation",
        description="The probability above which a class is predicted. With validation: the one "
        "that scores best there.",
    )
    class_weights: Literal["none", "sqrt", "balanced"] = Field(
        "none", description="How much more rare classes count in the loss: none, sqrt or balanced."
    )
    scored_nodes: int | None = Field(
        None, ge=1, description="Score only a fixed sample of so many nodes of each split."
    )
    loading: Loading = Field(
        "auto", description="Where batches are made: auto, device, background or foreground."
    )

    @model_validator(mode="before")
    @classmethod
    def _with_own_defaults(cls, given: dict[str, Any]) -> dict[str, Any]:
        return cls.DEFAULTS | given

    def adaptive_defaults(self, num_train: int) -> dict[str, Any]:
        """Values for the settings that depend on the number of training nodes."""
        return {}

    def adapted(self, num_train: int) -> Self:
        """With the adaptive defaults in place of the settings that are unset."""
        defaults = self.adaptive_defaults(num_train).items()
        return self.model_copy(update={k: v for k, v in defaults if getattr(self, k) is None})

    def recorded(self) -> dict[str, Any]:
        """Those that decide a run's result. `loading` changes only its speed and memory."""
        return self.model_dump(exclude={"loading"})

    def search_space(self, manifest: Manifest) -> SearchSpace:
        """What `trainer tune` may vary, around these adapted settings."""
        if manifest.is_regression or self.metric == "accuracy":  # Weights can only cost accuracy.
            return {}
        return {"class_weights": ("none", "sqrt", "balanced")}

    def memory_advice(self, device: torch.device) -> str:
        """What to change when training runs out of memory."""
        values = {key: getattr(self, key) for key in self.MEMORY_SETTINGS}
        named = [f"{key} from {value:,}" if value else key for key, value in values.items()]
        advice = f"Lower the setting {', or '.join(named)}." if named else ""
        if self.loading == "device" or (self.loading == "auto" and device.type != "cpu"):
            advice += " With loading=background, only a few batches are on the device at a time."
        return advice


class LoopSettings(ModelSettings):
    """What every network has, since the torch loop trains them all."""

    optimizer: Literal["adamw", "adam"] = Field(
        "adamw", description="adamw, or adam, whose weight decay is a term of the loss."
    )
    learning_rate: float = Field(1e-3, gt=0, description="The optimiser's step size.")
    weight_decay: float = Field(0.01, ge=0, description="How hard weights are pulled towards zero.")
    averaging: float = Field(
        0.98, ge=0, lt=1, description="The decay of the weights' moving average; 0 is off."
    )
    epochs: int = Field(500, ge=1, description="The most passes over the training nodes.")
    batch_size: int | None = Field(
        None, ge=1, description="Nodes in a batch. Unset, it grows with the training set."
    )
    patience: int | None = Field(
        None,
        ge=1,
        description="Epochs to wait for a better validation score. Unset: more on smaller data.",
    )
    precision: Literal["auto", "float32", "bfloat16", "float16"] = Field(
        "auto", description="The arithmetic of training: auto, float32, bfloat16 or float16."
    )

    def adaptive_defaults(self, num_train: int) -> dict[str, Any]:
        # The batch grows with the square root of the set, so a larger set takes both larger and
        # more steps. Patience is a roughly constant number of steps, counted in epochs.
        power_of_two = 2 ** round(math.log2(4 * math.sqrt(num_train)))
        batch_size = self.batch_size or min(max(power_of_two, MIN_BATCH_SIZE), MAX_BATCH_SIZE)
        epochs = math.ceil(PATIENCE_STEPS / math.ceil(num_train / batch_size))
        return {"batch_size": batch_size, "patience": min(max(epochs, MIN_PATIENCE), MAX_PATIENCE)}

    def is_mixed_on_cpu(self) -> bool:
        """Whether precision=auto means bfloat16 on a CPU that has it."""
        assert self.batch_size is not None, "settings must be adapted first"
        return self.batch_size >= LEAST_MIXED_BATCH

    def search_space(self, manifest: Manifest) -> SearchSpace:
        # In Adam the decay is a term of the loss, and far stronger.
        decays = (1e-6, 1e-2) if self.optimizer == "adam" else (0.01, 10.0)
        return {
            "learning_rate": Range(self.learning_rate / 2, 10 * self.learning_rate, is_log=True),
            "weight_decay": Range(*decays, is_log=True),
            **super().search_space(manifest),
        }
