"""A network on a node's own features: what can be learned without the graph."""

from pydantic import Field
from torch import Tensor

from trainer.bundle import Manifest
from trainer.models.layers import HopEncoder, LayeredSettings, Network


class MlpSettings(LayeredSettings):
    hops: int | None = Field(default=0, ge=0, le=0)
    label_hops: int | None = Field(default=0, ge=0)


class Mlp(Network):
    """logits = classifier(residual layers(encode(z_0)))."""

    settings_type = MlpSettings
    memory_settings = ("batch_size", "hidden")

    def __init__(self, settings: MlpSettings, manifest: Manifest) -> None:
        super().__init__(settings, manifest)
        self.encoder = HopEncoder(1, self.width, settings)

    def hops_read(self, last: int) -> range:
        return range(1)

    def pool(self, hops: Tensor) -> Tensor:
        encoded: Tensor = self.encoder(self.input_dropout(hops))
        return encoded.squeeze(1)
