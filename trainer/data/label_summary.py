"""The inputs of `auto` and `trees`: the hops, and a summary of however many label hops there are.

A model that has seen sparse labels needs far hops, and ten of them side by side would be mostly
noise. So it gets the first two, and one decayed sum of all.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from hopmill.bundle import Manifest
from trainer.data.batches import Tensors
from trainer.data.hop_inputs import HopInputs, HopSettings

NEAR_HOPS = 2
DECAY = 0.7  # For each hop of the sum.
LEAST_WEIGHT = 1e-9  # Added to a weight, so that none at all is the lowest logarithm.
WEIGHT_UNIT = 4.0  # Of that logarithm, which then varies about as a standardised column does.


class SummaryInputs(HopInputs):
    """A row of its label hops is the roots of the classes' shares, and then the log of the weight.

    A later bundle may have fewer label hops, or none. Those that it lacks count as empty.
    """

    labels_are_optional = True

    def __init__(self, settings: HopSettings, manifest: Manifest) -> None:
        super().__init__(settings, manifest)
        self.label_scaling = None  # So the weight stays comparable between bundles.
        self.shape = self.shape._replace(label_hops=min(self.stored_label_hops, NEAR_HOPS + 1))

    @property
    def label_spans(self) -> Sequence[range]:
        spans = super().label_spans
        far = [range(1, len(spans) + 1)] if len(spans) > NEAR_HOPS else []
        return [*spans[:NEAR_HOPS], *far]

    def label_weights(self, label_hops: Tensor) -> Tensor:
        """How much of the training labels reaches each row, on a scale that only rises with it."""
        return label_hops[:, -1, -1]

    def label_shares(self, label_hops: Tensor) -> Tensor:
        values = super().label_shares(label_hops)
        return values if self.label_units is not None else values**2

    def _unscaled(self, hops: Tensor, mass: Tensor, *labels: Tensor) -> Tensors:
        features = self._features(hops, mass)
        if not self.stored_label_hops:
            return (features,)
        if labels:
            sums, scale = self._summary(self._in_class_order(labels[0])), labels[1:]
        else:
            columns = 2 if self.label_units is not None else self.shape.label_width
            sums = features.new_zeros(len(features), self.shape.label_hops, columns)
            scale = (features.new_zeros(len(features), 2),)
        weights = sums[..., -1:]
        if self.label_units is None:
            values = (sums[..., :-1] / torch.where(weights > 0, weights, 1.0)).sqrt()
        else:
            values = self.label_units.of_label_hops(sums, *scale)[..., :-1]
        return features, torch.cat([values, scaled_weight(weights)], dim=-1)

    def _summary(self, label_hops: Tensor) -> Tensor:
        label_hops = functional.pad(
            label_hops, (0, 0, 0, self.stored_label_hops - label_hops.shape[1])
        )
        if label_hops.shape[1] <= NEAR_HOPS:
            return label_hops
        terms = label_hops
        if self.trained_on.settings["neighbor2seq.operator"] == "walk":
            # Its sums grow with every hop, and the last would be all that counts.
            terms = label_hops / functional.threshold(label_hops[..., -1:], 0.0, 1.0)
        decays = DECAY ** torch.arange(label_hops.shape[1], device=label_hops.device)
        far = (terms * decays[:, None]).sum(dim=1, keepdim=True)
        return torch.cat([label_hops[:, :NEAR_HOPS], far], dim=1)


def scaled_weight(weights: Tensor) -> Tensor:
    return (weights + LEAST_WEIGHT).log() / WEIGHT_UNIT
