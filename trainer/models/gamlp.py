"""GAMLP. Zhang et al. 2022, "Graph Attention Multi-Layer Perceptron"."""

import torch
from torch import Tensor, nn

from trainer.data.inputs import InputShape
from trainer.models.encoder import EncoderNetwork, HopEncoder, LayeredSettings

ATTENTION_WIDTH = 16


class Gamlp(EncoderNetwork):
    """outputs = classifier(residual layers(encode(sum over l of w_l z_l))).

    Each node has its own w = softmax(u . tanh(z_l A + r B) + c_l), where r is the mean of its hops.
    The hops are mixed before the first layer, so that its size does not grow with their number.
    """

    def __init__(self, settings: LayeredSettings, shape: InputShape, num_outputs: int) -> None:
        super().__init__(settings, shape, num_outputs)
        self.key_and_reference = nn.Linear(shape.width, 2 * ATTENTION_WIDTH)
        self.query = nn.Parameter(torch.zeros(ATTENTION_WIDTH))  # All hops start equal.
        self.hop_bias = nn.Parameter(torch.zeros(shape.length))
        self.encoder = HopEncoder(1, shape.width, settings)

    def attention(self, *tensors: Tensor) -> Tensor:
        by_hop, reference = self.key_and_reference(tensors[0]).chunk(2, dim=-1)
        keys: Tensor = by_hop + reference.mean(dim=1, keepdim=True)
        return (keys.tanh() @ self.query + self.hop_bias).softmax(dim=1)

    def pool(self, hops: Tensor) -> Tensor:
        mixed = self.attention(hops).unsqueeze(1) @ hops
        encoded: Tensor = self.encoder(self.input_dropout(mixed))
        return encoded.squeeze(1)
