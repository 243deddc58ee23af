"""SGC. Wu et al. 2019, "Simplifying Graph Convolutional Networks"."""

import torch
from torch import Tensor, nn

from trainer.data.hop_inputs import LabelHops
from trainer.data.inputs import InputShape
from trainer.models.hop_network import HopNetwork, HopNetworkSettings
from trainer.settings import LearningRate


class SgcSettings(HopNetworkSettings):
    MEMORY_SETTINGS = ("batch_size",)

    label_hops: LabelHops = 0
    learning_rate: LearningRate = 1e-2


class Sgc(HopNetwork):
    """outputs = z_L W + b: one linear layer on the last hop, and on any label hops."""

    def __init__(self, settings: SgcSettings, shape: InputShape, num_outputs: int) -> None:
        super().__init__(settings, shape)
        width = shape.width + shape.label_hops * shape.label_width
        self.classifier = nn.Linear(width, num_outputs)
        for parameter in self.classifier.parameters():  # The loss is convex: no tie needs breaking.
            nn.init.zeros_(parameter)

    def embed(self, *tensors: Tensor) -> Tensor:
        hop, *label_hops = (x.flatten(1) for x in tensors)
        return torch.cat([self.input_dropout(hop), *label_hops], dim=1)
