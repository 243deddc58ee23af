"""A network on a node's own features: what can be learned without the graph."""

from pydantic import Field, field_validator
from torch import Tensor

from hopmill.bundle import Manifest
from trainer.models.layers import HopEncoder, LayeredSettings, Network


class MlpSettings(LayeredSettings):
    hops: int | None = 0
    label_hops: int | None = Field(default=0, ge=0)

    @field_validator("hops")
    @classmethod
    def _none(cls, hops: int | None) -> int:
        if hops:
            raise ValueError("mlp reads hop 0 alone")
        return 0


class Mlp(Network):
    """logits = classifier(residual layers(encode(z_0)))."""

    settings_type = MlpSettings
    memory_settings = ("batch_size", "hidden")

    def __init__(self, settings: MlpSettings, manifest: Manifest) -> None:
        super().__init__(settings, manifest)
        self.encoder = HopEncoder(1, self.width, settings)

    def pool(self, hops: Tensor) -> Tensor:
        encoded: Tensor = self.encoder(self.input_dropout(hops))
        return encoded.squeeze(1)
