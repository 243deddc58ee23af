"""The inputs of a model that reads a subgraphs bundle."""

from typing import Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from hopmill.bundle import Bundle, Manifest, Split
from trainer.data.batches import Loader, Tensors
from trainer.data.inputs import Inputs, InputShape
from trainer.data.rows import Rows, fixed_sample
from trainer.data.scaling import NodeScaling
from trainer.data.subgraph_loader import SubgraphLoader
from trainer.settings import ModelSettings

MEMORY_ADVICE = {
    "cluster": " A batch holds at least one whole part: raise partition.parts.",
    "neighbor": " A batch also grows with fanout and sampled_hops.",
    "full": " With sampler=full a batch is the whole graph: use another.",
}


class SubgraphSettings(ModelSettings):
    sampler: Literal["ppr", "cluster", "neighbor", "full"] = Field(
        "ppr", description="Which nodes join a batch's targets: ppr, cluster, neighbor or full."
    )
    fanout: int = Field(5, ge=1, description="Neighbours a node, with sampler=neighbor.")
    sampled_hops: int = Field(2, ge=1, description="Hops to sample, with sampler=neighbor.")

    def memory_advice(self, device: torch.device) -> str:
        return super().memory_advice(device) + MEMORY_ADVICE.get(self.sampler, "")


class SubgraphInputs(Inputs):
    """A batch's tensors are its nodes' features, the targets' places, and an `Adjacency`."""

    bundle_kind = "subgraphs"
    pipeline_settings = ("coarsen.enabled", "ppr.top_k", "ppr.alpha", "ppr.epsilon")

    def __init__(self, settings: SubgraphSettings, manifest: Manifest) -> None:
        super().__init__(settings, manifest)
        self._settings, self.shape = settings, InputShape(len(manifest.feature_names))
        self.scaling = NodeScaling(self.shape.width, manifest.binary_features)

    def fit(self, bundle: Bundle, train_rows: Rows) -> None:
        self.scaling.measure(bundle.array("features"))

    def loader(self, bundle: Bundle, reused: Rows | None = None) -> Loader:
        settings = self._settings
        fanouts = (settings.fanout,) * settings.sampled_hops
        return SubgraphLoader(
            bundle, self._scaled, self.device, settings.sampler, fanouts, settings.loading
        )

    def batched_together(self, bundle: Bundle) -> dict[str, Rows]:
        """A node's output depends on the rest of its batch, so `evaluate` and `predict` use these.

        The test group has the unlabelled test rows too, so that having a label changes no
        prediction. Only a sample, taken for `scored_nodes`, is of labelled rows alone.
        """
        most, test = (
            self._settings.scored_nodes,
            np.flatnonzero(bundle.array("split") == Split.TEST),
        )
        if most is not None and len(test) > most:
            test = fixed_sample(bundle.labelled_rows(Split.TEST), most)
        return {"valid": fixed_sample(bundle.labelled_rows(Split.VALID), most), "test": test}

    def _scaled(self, features: Tensor, is_coarse: Tensor, *graph: Tensor) -> Tensors:
        return self.scaling(self._in_training_order(features), is_coarse), *graph
