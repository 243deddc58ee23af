"""Batches of induced subgraphs, each built while the model works on the one before."""

from collections.abc import Iterator

import numpy as np
import torch

from hopmill.bundle import Bundle
from trainer.batches import Batch, Prepare, Rows
from trainer.batches.graph import Graph, graph_bytes
from trainer.batches.loading import load
from trainer.batches.samplers import SAMPLERS, Nodes, Sampling, Topology
from trainer.config import Loading
from trainer.devices import should_keep


class SubgraphBatches:
    """The host lists a batch's nodes. Their edges and features are found where the graph is."""

    def __init__(
        self,
        bundle: Bundle,
        prepare: Prepare,
        device: torch.device,
        sampler: str,
        fanouts: tuple[int, ...],
        loading: Loading = "auto",
    ) -> None:
        # A CPU has the graph already, and NumPy builds a subgraph faster there than torch does.
        is_host = loading == "auto" and device.type == "cpu"
        is_kept = not is_host and should_keep(graph_bytes(bundle), device, loading)
        self.description = "built on the device" if is_kept else "built from the files"
        self._bundle, self._graph = bundle, Graph(bundle, device if is_kept else None)
        self._topology, self._prepare, self._device = Topology(bundle), prepare, device
        self._sample, self._fanouts = SAMPLERS[sampler], fanouts
        self._threads = int(loading != "foreground")
        self._node_index, self._labels = bundle.array("node_index"), bundle.array("labels")

    def __call__(
        self, rows: Rows, batch_size: int, rng: np.random.Generator | None = None
    ) -> Iterator[Batch]:
        sampling = Sampling(self._bundle, self._topology, self._fanouts, batch_size, rng)
        for batch in load(self._sample(sampling, rows), self._build, self._device, self._threads):
            yield batch._replace(inputs=self._prepare(*batch.inputs))

    def _build(self, sample: tuple[Rows, Nodes]) -> Batch:
        rows, others = sample
        inputs = self._graph.subgraph(self._node_index[rows], others)
        return Batch(rows, inputs, torch.from_numpy(self._labels[rows]))
