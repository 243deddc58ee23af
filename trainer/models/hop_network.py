"""What every network that reads hops has."""

from typing import ClassVar, Self

from pydantic import Field

from hopmill.bundle import Manifest
from trainer.data.hop_inputs import HopSettings
from trainer.data.inputs import InputShape
from trainer.models.base import Network
from trainer.models.dropout import Dropout
from trainer.settings import LoopSettings, Range, SearchSpace


class HopNetworkSettings(HopSettings, LoopSettings):
    MEMORY_SETTINGS: ClassVar[tuple[str, ...]] = ("batch_size", "hops")

    input_dropout: float = Field(0.0, ge=0, lt=1, description="Dropout on the features.")
    self_training: float = Field(
        0.0, ge=0, description="The weight of the loss on unlabelled nodes; 0 is off."
    )

    @property
    def unlabelled_weight(self) -> float:
        return self.self_training

    def adapted(self, num_train: int) -> Self:
        # Raw inputs are counts of walks, which are far past float16's range.
        is_raw = self.inputs == "raw" and self.precision == "auto"
        update = {"precision": "float32"} if is_raw else {}
        return super().adapted(num_train).model_copy(update=update)

    def search_space(self, manifest: Manifest) -> SearchSpace:
        space = super().search_space(manifest) | {"input_dropout": Range(0.0, 0.7)}
        return space | self.hop_ranges(manifest)


class HopNetwork(Network):
    """Its tensors are the hops, (batch, length, width), and any label hops."""

    def __init__(self, settings: HopNetworkSettings, shape: InputShape, hidden: int = 0) -> None:
        super().__init__()
        self.input_dropout = Dropout(settings.input_dropout)
        self.scoring_batch_size = shape.scoring_batch_size(hidden)
