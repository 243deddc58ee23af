"""Batches of induced subgraphs, built on a thread while the model works on the one before."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from trainer.batches import Batch, Rows
from trainer.batches.graph import Graph, Nodes
from trainer.batches.samplers import SAMPLERS, Sampling
from trainer.bundle import Bundle


class SubgraphBatches:
    """Inputs are the features, which nodes are coarse, the targets' places, and the adjacency."""

    def __init__(self, bundle: Bundle, sampler: str, fanouts: tuple[int, ...]) -> None:
        self._bundle, self._graph = bundle, Graph(bundle)
        self._sample, self._fanouts = SAMPLERS[sampler], fanouts
        self._node_index = bundle.array("node_index")

    def __call__(
        self, rows: Rows, batch_size: int, rng: np.random.Generator | None = None
    ) -> Iterator[Batch]:
        sampling = Sampling(self._bundle, self._graph, self._fanouts, batch_size, rng)
        batches = (self._build(*sample) for sample in self._sample(sampling, rows))
        with ThreadPoolExecutor(1) as thread:
            upcoming = thread.submit(lambda: next(batches, None))
            while (batch := upcoming.result()) is not None:
                upcoming = thread.submit(lambda: next(batches, None))
                yield batch

    def _build(self, rows: Rows, sampled: Nodes) -> Batch:
        graph, targets = self._graph, self._node_index[rows]
        nodes = np.sort(np.concatenate([targets, sampled]))
        nodes = nodes[np.diff(nodes, prepend=-1) > 0]
        is_coarse = torch.from_numpy(nodes >= graph.num_nodes)
        places = torch.from_numpy(np.searchsorted(nodes, targets))
        return Batch(rows, (graph.features(nodes), is_coarse, places, *graph.adjacency(nodes)))
