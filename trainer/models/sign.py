"""SIGN. Frasca et al. 2020, "SIGN: Scalable Inception Graph Neural Networks"."""

from torch import Tensor

from hopmill.bundle import Manifest
from trainer.models.layers import HopEncoder, LayeredSettings, Network


class Sign(Network):
    """logits = classifier(residual layers(encode([h_0, ..., h_L]))), where h_l = encode_l(z_l)."""

    settings_type = LayeredSettings

    def __init__(self, settings: LayeredSettings, manifest: Manifest) -> None:
        super().__init__(settings, manifest)
        self.encoder = HopEncoder(self.length, self.width, settings)
        self.joint = HopEncoder(1, self.length * settings.hidden, settings)

    def pool(self, hops: Tensor) -> Tensor:
        side_by_side = self.encoder(self.input_dropout(hops)).flatten(1)
        joined: Tensor = self.joint(side_by_side.unsqueeze(1))
        return joined.squeeze(1)
