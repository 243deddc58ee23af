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
        None,
        description="The score that chooses the best epoch and is reported. Default: accuracy, "
        "roc_auc, micro_f1 or r2, depending on the labels.",
    )
    threshold: Annotated[float, Field(gt=0, lt=1)] | Literal["validation"] = Field(
        "validation",
        description="A class is predicted if its probability is above this. `validation` picks the "
        "threshold that scores best on the validation split.",
    )
    class_weights: Literal["none", "sqrt", "balanced"] = Field(
        "none",
        description="Extra weight for rare classes in the loss: `none`, `balanced` (every "
        "class has the same total weight) or `sqrt` (half way).",
    )
    scored_nodes: int | None = Field(
        None,
        ge=1,
        description="Score only a fixed sample of this many validation nodes, and of this many "
        "test nodes. Default: all of them.",
    )
    loading: Loading = Field(
        "auto",
        description="How batches are loaded: kept on the `device`, or read from the files in "
        "the `background` or `foreground`. `auto` keeps them on the device if they fit.",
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
        "adamw",
        description="The optimiser: `adamw`, or `adam`, in which weight decay is a term of the "
        "loss.",
    )
    learning_rate: float = Field(1e-3, gt=0, description="The optimiser's step size.")
    weight_decay: float = Field(
        0.01, ge=0, description="How strongly the weights are pulled towards zero."
    )
    averaging: float = Field(
        0.98,
        ge=0,
        lt=1,
        description="The decay per step of the moving average of the weights. 0 turns "
        "averaging off.",
    )
    epochs: int = Field(
        500, ge=1, description="The maximum number of epochs, or passes over the training nodes."
    )
    batch_size: int | None = Field(
        None,
        ge=1,
        description="The number of training nodes in a batch. If unset, it grows with the "
        "training set.",
    )
    patience: int | None = Field(
        None,
        ge=1,
        description="Training stops after this many epochs without a better validation score. If "
        "unset, a smaller training set gets more epochs.",
    )
    precision: Literal["auto", "float32", "bfloat16", "float16"] = Field(
        "auto",
        description="The number format used in training: `float32`, `bfloat16`, `float16`, or "
        "`auto` to suit the device.",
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
