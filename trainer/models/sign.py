"""SIGN. Frasca et al. 2020, "SIGN: Scalable Inception Graph Neural Networks"."""

from torch import Tensor

from trainer.data.inputs import InputShape
from trainer.models.encoder import EncoderNetwork, HopEncoder, LayeredSettings


class Sign(EncoderNetwork):
    """outputs = classifier(residual layers(encode([h_0, ..., h_L]))), where h_l = encode_l(z_l)."""

    def __init__(self, settings: LayeredSettings, shape: InputShape, num_outputs: int) -> None:
        super().__init__(settings, shape, num_outputs)
        self.encoder = HopEncoder(shape.length, shape.width, settings)
        self.joint = HopEncoder(1, shape.length * settings.hidden, settings)

    def pool(self, hops: Tensor) -> Tensor:
        side_by_side = self.encoder(self.input_dropout(hops)).flatten(1)
        joined: Tensor = self.joint(side_by_side.unsqueeze(1))
        return joined.squeeze(1)
