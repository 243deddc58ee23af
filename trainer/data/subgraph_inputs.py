"""The inputs of a model that reads a subgraphs bundle: targets, and the nodes around them."""

from collections.abc import Iterator
from typing import Literal

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray
from pydantic import Field
from torch import Tensor

from hopmill.bundle import Bundle, Manifest, Split
from hopmill.limits import core_limit
from trainer.data.batches import Batch, Loader, Prepare, Tensors, prefetch
from trainer.data.graph import FILES, Graph
from trainer.data.inputs import Inputs, InputShape
from trainer.data.masks import Masks
from trainer.data.rows import Rows, even_batches, fixed_sample
from trainer.data.scaling import NodeScaling
from trainer.devices import should_keep
from trainer.settings import ModelSettings

FEW_CORES = 2
MEMORY_ADVICE = {
    "cluster": " A batch holds at least one whole part: raise partition.parts.",
    "neighbor": " A batch also grows with fanout and sampled_hops.",
    "full": " With sampler=full a batch is the whole graph: use another.",
}

Sample = tuple[Rows, NDArray[np.int64]]  # Target rows, and nodes in any order, with repeats.


class SubgraphSettings(ModelSettings):
    sampler: Literal["ppr", "cluster", "neighbor", "full"] = Field(
        "ppr",
        description="How the subgraph around a batch's target nodes is chosen: by their `ppr` "
        "lists, by `cluster`, by `neighbor` sampling, or the `full` graph.",
    )
    fanout: int = Field(
        5,
        ge=1,
        description="With sampler=neighbor, the number of neighbours sampled for each node.",
    )
    sampled_hops: int = Field(
        2,
        ge=1,
        description="With sampler=neighbor, the number of hops over which neighbours are sampled.",
    )

    def memory_advice(self, device: torch.device) -> str:
        return super().memory_advice(device) + MEMORY_ADVICE.get(self.sampler, "")


class SubgraphInputs(Inputs):
    """A batch's tensors are its nodes' scaled features, and the rest of `Graph.subgraph`."""

    bundle_kind = "subgraphs"
    has_fixed_sizes = False
    pipeline_settings = ("coarsen.enabled", "ppr.top_k", "ppr.alpha", "ppr.epsilon")

    def __init__(self, settings: SubgraphSettings, manifest: Manifest) -> None:
        super().__init__(settings, manifest)
        self.shape = InputShape(len(manifest.feature_names))
        self.scaling = NodeScaling(self.shape.width, manifest.binary_features, Masks.of(manifest))

    def _fit_scaling(self, bundle: Bundle, train_rows: Rows) -> None:
        self.scaling.measure(bundle.array("features"))

    def loader(self, bundle: Bundle, reused: Rows | None = None) -> Loader:
        return SubgraphLoader(bundle, self._scaled, self.device, self.settings)

    def batched_together(self, bundle: Bundle) -> dict[str, Rows]:
        """A node's output depends on the rest of its batch, so `evaluate` and `predict` use these.

        The test group has the unlabelled test rows too, so that having a label changes no
        prediction. Only a sample, taken for `scored_nodes`, is of labelled rows alone.
        """
        most = self.settings.scored_nodes
        test = np.flatnonzero(bundle.array("split") == Split.TEST)
        if most is not None and len(test) > most:
            test = fixed_sample(bundle.labelled_rows(Split.TEST), most)
        return {"valid": fixed_sample(bundle.labelled_rows(Split.VALID), most), "test": test}

    def _scaled(self, features: Tensor, is_coarse: Tensor, *graph: Tensor) -> Tensors:
        return self.scaling(self._in_training_order(features), is_coarse), is_coarse, *graph


class SubgraphLoader:
    """The host lists a batch's nodes. Their edges and features are found where the graph is.

    It has a method for each value of the setting `sampler`.
    """

    def __init__(
        self, bundle: Bundle, prepare: Prepare, device: torch.device, settings: SubgraphSettings
    ) -> None:
        self._bundle, self._settings = bundle, settings
        self._prepare, self._device = prepare, device
        # A CPU has the graph already, and NumPy builds a subgraph faster there than torch does.
        is_host = settings.loading == "auto" and device.type == "cpu"
        size_bytes = sum(bundle.array(name).nbytes for name in FILES)
        is_kept = not is_host and should_keep(size_bytes, device, settings.loading)
        self.description = "built on the device" if is_kept else "built from the files"
        # Where torch has only a core or two, a thread that takes one stalls every operation.
        is_crowded = is_host and core_limit() <= torch.get_num_threads() <= FEW_CORES
        self._threads = 0 if is_crowded or settings.loading == "foreground" else 1
        self._graph = Graph(bundle, device if is_kept else None)
        self._indptr, self._indices = bundle.array("indptr"), bundle.array("indices")
        self._part, self._node_index = bundle.array("part"), bundle.array("node_index")
        self._coarse_nodes = len(self._part) + np.arange(len(bundle.array("coarse_features")))

    def __call__(
        self, rows: Rows, batch_size: int, rng: Generator | None = None
    ) -> Iterator[Batch]:
        samples = getattr(self, self._settings.sampler)(rows, batch_size, rng)
        labels = self._bundle.array("labels")

        def build(sample: Sample) -> Batch:
            targets, others = sample
            tensors = self._graph.subgraph(self._node_index[targets], others)
            return Batch(targets, tensors, torch.from_numpy(labels[targets]))

        for batch in prefetch(samples, build, self._device, self._threads):
            yield batch._replace(tensors=self._prepare(*batch.tensors))

    def ppr(self, rows: Rows, batch_size: int, rng: Generator | None) -> Iterator[Sample]:
        """The targets' stored lists."""
        lists = self._bundle.array("ppr_nodes")
        for chosen in even_batches(rows, batch_size, _or_fixed(rng)):
            nodes = lists[chosen].ravel()
            yield chosen, nodes[nodes >= 0]

    def cluster(self, rows: Rows, batch_size: int, rng: Generator | None) -> Iterator[Sample]:
        """Whole parts, as in Cluster-GCN, and all the coarse nodes.

        Parts are added until the batch has its targets, or as many nodes as their lists could hold.
        It holds at least one part, however large.
        """
        most_nodes = batch_size * self._bundle.manifest.settings["ppr.top_k"]
        row_parts = self._part[self._node_index[rows]]
        sizes = np.zeros(self._part.max() + 1, np.int64)
        np.add.at(sizes, self._part, 1)
        targets = np.bincount(row_parts, minlength=len(sizes))
        waiting = _or_fixed(rng).permutation(len(sizes))
        while len(waiting):
            fits = targets[waiting].cumsum() <= batch_size
            fits &= sizes[waiting].cumsum() <= most_nodes
            parts, waiting = np.split(waiting, [max(fits.sum(), 1)])
            is_chosen = np.isin(np.arange(len(sizes)), parts)
            if len(chosen := rows[is_chosen[row_parts]]):
                members = np.flatnonzero(is_chosen[self._part])
                yield chosen, np.concatenate([members, self._coarse_nodes])

    def neighbor(self, rows: Rows, batch_size: int, rng: Generator | None) -> Iterator[Sample]:
        """A few neighbours of each node, hop by hop as in GraphSAGE, and their coarse nodes."""
        draws, fanout = _or_fixed(rng), self._settings.fanout
        for chosen in even_batches(rows, batch_size, _or_fixed(rng)):
            nodes = frontier = self._node_index[chosen]
            for _ in range(self._settings.sampled_hops):
                starts = self._indptr[frontier, None]
                degrees = self._indptr[frontier + 1, None] - starts
                # Evenly spaced from a random start: no repeats, and each is equally likely.
                taken = np.minimum(degrees, fanout)
                picks = np.arange(taken.max(initial=0))
                places = (draws.integers(degrees.clip(1)) + picks * degrees) // taken.clip(1)
                frontier = np.setdiff1d(self._indices[(starts + places)[picks < taken]], nodes)
                nodes = np.concatenate([nodes, frontier])
            if len(self._coarse_nodes):
                nodes = np.concatenate([nodes, self._coarse_nodes[self._part[nodes]]])
            yield chosen, nodes

    def full(self, rows: Rows, batch_size: int, rng: Generator | None) -> Iterator[Sample]:
        """The whole graph as one batch, as earlier implicit networks train."""
        yield rows, np.arange(len(self._part) + len(self._coarse_nodes))


def _or_fixed(rng: Generator | None) -> Generator:
    """Scoring has no generator, but its targets too are shuffled, the same way every time.

    A node's output depends on the others in its batch, and a file is often sorted by label. In the
    file's order, a node would be batched with its own class, and the score would be too high.
    """
    return rng or np.random.default_rng(0)
