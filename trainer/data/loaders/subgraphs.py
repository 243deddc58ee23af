"""Batches of induced subgraphs, each built while the model works on the one before."""

from collections.abc import Iterator

import numpy as np
import torch

from hopmill.bundle import Bundle
from trainer.data.loaders import Batch, Prepare
from trainer.data.loaders.graph import Graph, graph_bytes
from trainer.data.loaders.prefetch import prefetch
from trainer.data.loaders.samplers import Nodes, Samplers
from trainer.data.rows import Rows
from trainer.devices import Loading, should_keep


class SubgraphLoader:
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
        self._graph = Graph(bundle, device if is_kept else None)
        self._sample = getattr(Samplers(bundle, fanouts), sampler)
        self._prepare, self._device, self._threads = prepare, device, int(loading != "foreground")
        self._node_index, self._labels = bundle.array("node_index"), bundle.array("labels")

    def __call__(
        self, rows: Rows, batch_size: int, rng: np.random.Generator | None = None
    ) -> Iterator[Batch]:
        samples = self._sample(rows, batch_size, rng)
        for batch in prefetch(samples, self._build, self._device, self._threads):
            yield batch._replace(tensors=self._prepare(*batch.tensors))

    def _build(self, sample: tuple[Rows, Nodes]) -> Batch:
        rows, others = sample
        tensors = self._graph.subgraph(self._node_index[rows], others)
        return Batch(rows, tensors, torch.from_numpy(self._labels[rows]))
