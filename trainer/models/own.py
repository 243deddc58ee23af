"""A user's own module, as a model of a hops bundle."""

import math

from pydantic import Field
from torch import Tensor, nn

from hopmill.bundle import Manifest
from hopmill.errors import InputError
from trainer.models.hop_model import HopModel, HopSettings


class OwnSettings(HopSettings):
    label_hops: int | None = Field(default=0, ge=0)  # They are one more argument to the module.


class Own(HopModel):
    """logits = module(hops), or module(hops, label hops)."""

    settings_type = OwnSettings
    memory_settings = ("batch_size", "hops")
    raw_limit = math.inf  # A module of the user's gets raw inputs as they are stored.

    def __init__(self, settings: OwnSettings, manifest: Manifest, module: nn.Module) -> None:
        super().__init__(settings, manifest)
        self.module, self.classifier = module, nn.Identity()
        self._classes = len(manifest.classes)

    def embed(self, *inputs: Tensor) -> Tensor:
        # In evaluation they may be views of the rows that are kept, and the module may change them.
        hops, *label_hops = inputs if self.training else (x.clone() for x in inputs)
        logits: Tensor = self.module(self.input_dropout(hops), *label_hops)
        if logits.shape != (expected := (len(hops), self._classes)):
            raise InputError(
                f"The module returned the shape {tuple(logits.shape)}. It must return a logit for "
                f"each node and class, which for this batch is {expected}."
            )
        return logits
