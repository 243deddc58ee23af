"""A network on a node's own features: what can be learned without the graph."""

from pydantic import Field, field_validator
from torch import Tensor

from trainer.data.hop_inputs import LabelHops
from trainer.data.inputs import InputShape
from trainer.models.encoder import EncoderNetwork, HopEncoder, LayeredSettings


class MlpSettings(LayeredSettings):
    MEMORY_SETTINGS = ("batch_size", "hidden")

    hops: int | None = Field(0, description="Always 0: this model does not see the graph.")
    label_hops: LabelHops = 0

    @field_validator("hops")
    @classmethod
    def _none(cls, hops: int | None) -> int:
        if hops:
            raise ValueError("mlp reads hop 0 alone")
        return 0


class Mlp(EncoderNetwork):
    """outputs = classifier(residual layers(encode(z_0)))."""

    def __init__(self, settings: MlpSettings, shape: InputShape, num_outputs: int) -> None:
        super().__init__(settings, shape, num_outputs)
        self.encoder = HopEncoder(1, shape.width, settings)

    def pool(self, hops: Tensor) -> Tensor:
        encoded: Tensor = self.encoder(self.input_dropout(hops))
        return encoded.squeeze(1)
