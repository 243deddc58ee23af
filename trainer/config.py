"""The settings of training that every model shares."""

import math
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

from pydantic import Field

from hopmill.bundle import Manifest
from hopmill.settings import Settings

# Below this many rows, a step's fixed cost outweighs its arithmetic.
MIN_BATCH_SIZE = 64
MAX_BATCH_SIZE = 8192
PATIENCE_STEPS = 400
MIN_PATIENCE = 8
MAX_PATIENCE = 60
MAX_HIDDEN = 1_000_000

Metric = Literal["accuracy", "roc_auc", "average_precision", "f1", "micro_f1", "macro_f1"]
Loading = Literal["auto", "device", "background", "foreground"]
Probability = Annotated[float, Field(gt=0, lt=1)]


class Range(NamedTuple):
    """Of whole numbers, if its ends are."""

    low: float
    high: float
    is_log: bool = False


SearchSpace = dict[str, Range | Sequence[Any]]


class TrainSettings(Settings):
    # These change how a run gets its result, and not the result.
    INCIDENTAL: ClassVar[set[str]] = {"loading"}

    optimizer: Literal["adamw", "adam"] = "adamw"
    learning_rate: float = Field(default=1e-3, gt=0)
    weight_decay: float = Field(default=0.01, ge=0)
    averaging: float = Field(default=0.98, ge=0, lt=1)
    epochs: int = Field(default=500, ge=1)
    batch_size: int | None = Field(default=None, ge=1)
    patience: int | None = Field(default=None, ge=1)
    scored_nodes: int | None = Field(default=None, ge=1)
    metric: Metric | None = None
    class_weights: Literal["none", "sqrt", "balanced"] = "none"
    threshold: Probability | Literal["validation"] = "validation"
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    loading: Loading = "auto"

    def adapted(self, num_train: int) -> Self:
        """Fill in the batch size and the patience that suit a training set of this size.

        The batch grows with the square root of the set, so a larger set takes both larger and more
        steps. Patience is a roughly constant number of steps, counted in epochs.
        """
        power_of_two = 2 ** round(math.log2(4 * math.sqrt(num_train)))
        batch_size = self.batch_size or min(max(power_of_two, MIN_BATCH_SIZE), MAX_BATCH_SIZE)
        epochs = math.ceil(PATIENCE_STEPS / math.ceil(num_train / batch_size))
        patience = self.patience or min(max(epochs, MIN_PATIENCE), MAX_PATIENCE)
        return self.model_copy(update={"batch_size": batch_size, "patience": patience})

    def recorded(self) -> dict[str, Any]:
        return self.model_dump(exclude=self.INCIDENTAL)

    def search_space(self, manifest: Manifest) -> SearchSpace:
        """What `trainer tune` may vary, around these adapted settings."""
        space: SearchSpace = {
            "learning_rate": Range(self.learning_rate / 2, 10 * self.learning_rate, is_log=True),
            "weight_decay": Range(0.01, 10.0, is_log=True),
        }
        if self.optimizer == "adam":  # There it is a term of the loss, and far stronger.
            space["weight_decay"] = Range(1e-6, 1e-2, is_log=True)
        if self.metric != "accuracy":  # Weights can only cost accuracy.
            space["class_weights"] = ("none", "sqrt", "balanced")
        return space


def around(width: int) -> tuple[int, ...]:
    return max(width // 2, 1), width, min(2 * width, MAX_HIDDEN)


def dropout_for(num_train: int) -> float:
    """Falls with the training set: from 0.85 at 140 nodes to 0.27 at a million."""
    return round(min(max(0.85 - 0.15 * math.log10(num_train / 140), 0.25), 0.85), 2)
