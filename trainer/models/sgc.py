"""SGC. Wu et al. 2019, "Simplifying Graph Convolutional Networks"."""

import torch
from pydantic import Field
from torch import Tensor, nn

from hopmill.bundle import Manifest
from trainer.models.hop_model import HopModel, HopSettings


class SgcSettings(HopSettings):
    label_hops: int | None = Field(default=0, ge=0)
    learning_rate: float = Field(default=1e-2, gt=0)


class Sgc(HopModel):
    """logits = z_L W + b: one linear layer on the last hop, and on any label hops."""

    settings_type = SgcSettings
    memory_settings = ("batch_size",)

    def __init__(self, settings: SgcSettings, manifest: Manifest) -> None:
        super().__init__(settings, manifest)
        width = self.width + self.label_hops * self.label_width
        self.classifier = nn.Linear(width, len(manifest.classes))
        for parameter in self.classifier.parameters():  # The loss is convex: no tie needs breaking.
            nn.init.zeros_(parameter)

    def hops_read(self, last: int) -> range:
        return range(last, last + 1)

    def embed(self, *inputs: Tensor) -> Tensor:
        hop, *label_hops = (x.flatten(1) for x in inputs)
        return torch.cat([self.input_dropout(hop), *label_hops], dim=1)
