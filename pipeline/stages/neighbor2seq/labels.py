"""Hops of the training labels, in which no row holds its own label or any held-out one.

The training nodes fall into folds. Each fold's rows are the hops of the other folds' labels, and
all other rows are those of every training label. So each group of rows is a propagation of its own.
Taking a node's share back out of one common propagation would be cheaper, but the rounding that it
leaves behind still tells the label.

Hop 0 has a column for each class and a last one of ones, on the nodes whose labels are known.
"""

from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hopmill.bundle import NO_FOLD, NO_LABEL
from pipeline.engine.arrays import StoredArray, join_lanes
from pipeline.engine.budget import Budget
from pipeline.engine.builds import Build
from pipeline.engine.bundles import BundleArray
from pipeline.engine.stage import Phase
from pipeline.kernels.hashing import fill_folds
from pipeline.kernels.hops import fill_slab
from pipeline.stages.neighbor2seq.propagation import Lane, Loads, Propagation, Slab, column_lanes
from pipeline.stages.neighbor2seq.reach import Depths, find_depths
from pipeline.stages.neighbor2seq.view import View
from pipeline.stages.targets import Targets

ARRAY_MARK = "labels-"  # In the name of each of its arrays.
NO_ROW = -2  # The group of a node that is no target.


class LabelHops:
    """The label hops of one view's targets."""

    def __init__(self, build: Build, view: View) -> None:
        self._build, self._view, self.ingest = build, view, view.in_whole_graph.ingest
        self.sizing = view.sizing.of_labels(len(self.ingest.outcome.facts["classes"]))
        self.training = Targets.training(self.ingest)
        self.folds = np.empty(self.training.total, np.int8)
        fill_folds(self.sizing.settings.label_folds, self.folds)
        self.is_training_graph = view.targets.ingest is not self.ingest
        self.group_of = self.folds
        if not self.is_training_graph:
            self.group_of = np.where(view.targets.mask, np.int8(NO_FOLD), np.int8(NO_ROW))
            if view.targets.mask[self.training.mask].any():
                self.group_of[self.training.mask] = self.folds
        every = range(NO_FOLD, self.sizing.settings.label_folds)
        self.groups = [group for group in every if (self.group_of == group).any()]

    def phases(self, budget: Budget) -> Generator[Phase, None, None]:
        for group in self.groups:
            targets = Targets(self._view.targets.ingest, self.group_of == group)
            view = replace(self._view_of(group), targets=targets)
            depths = yield from find_depths(self._build, view)
            yield from _GroupPropagation(self._build, view, depths, self, group).phases(budget)

    def arrays(self) -> dict[str, BundleArray]:
        csr, columns = self._view.csr, self.sizing.geometry.shape.features
        block_rows = self._view.targets.count(csr.row_starts)

        def groups_in(block: int) -> NDArray[np.int8]:
            return np.asarray((own := self.group_of[csr.rows(block)])[own != NO_ROW])

        def rows(stored: dict[int, list[StoredArray]], block: int) -> Iterator[NDArray[Any]]:
            every, step = groups_in(block), self.sizing.segment_rows
            for segment, groups in enumerate(np.split(every, range(step, len(every), step))):
                out = np.empty((len(groups), columns), np.float32)
                for group, arrays in stored.items():
                    own = np.empty((np.count_nonzero(groups == group), columns), np.float32)
                    lanes = (array.read(block, segment=segment) for array in arrays)
                    out[groups == group] = join_lanes(lanes, own)
                yield out

        files = {"label_fold": BundleArray("int8", (), block_rows, lambda b: [groups_in(b)])}
        lanes = {group: column_lanes(self._view_of(group)) for group in self.groups}
        for hop in range(1, self.sizing.settings.hops + 1):
            stored = {
                group: [self._build.array(lane.targets(hop)) for lane in lanes[group]]
                for group in self.groups
            }
            reads = [array for arrays in stored.values() for array in arrays]
            files[f"label_hop_{hop}"] = BundleArray(
                "float32", (columns,), block_rows, partial(rows, stored), reads
            )
        return files

    def _view_of(self, group: int) -> View:
        name = "all" if group == NO_FOLD else f"fold{group}"
        prefix = f"{self._view.prefix}{ARRAY_MARK}{name}-"
        return replace(self._view, prefix=prefix, sizing=self.sizing)


class _GroupPropagation(Propagation):
    has_mass = False
    setting = "neighbor2seq.label_hops"

    def __init__(
        self, build: Build, view: View, depths: Depths, whole: LabelHops, group: int
    ) -> None:
        super().__init__(build, view, depths)
        self._whole, self._group = whole, group
        self._labels = whole.ingest.array("labels")
        self.subject = "label columns" if group == NO_FOLD else f"fold {group}'s label columns"

    def _first_loads(self, lanes: Sequence[Lane], slab: Slab) -> Loads:
        counts = self._whole.training.count_by_block(self._labels.layout)
        first_ranks = list(accumulate(counts, initial=0))[:-1]
        loads = [
            partial(self._load_labels, block, first, lanes, slab)
            for block, first in enumerate(first_ranks)
        ]
        return loads, [self._labels]

    def _load_labels(self, block: int, first_rank: int, lanes: Sequence[Lane], slab: Slab) -> None:
        whole, (start, stop) = self._whole, self._labels.layout.bounds(block)
        rows = np.flatnonzero(whole.training.mask[start:stop])
        end_rank = first_rank + len(rows)
        if whole.is_training_graph:  # Its node i is the training node of rank i.
            slab[first_rank:end_rank], nodes = 0, np.arange(first_rank, end_rank)
        else:
            slab[start:stop], nodes = 0, rows + start
        labels = self._labels.read(block)[rows]
        is_known = (labels if labels.ndim == 1 else labels[:, 0]) != NO_LABEL
        is_known &= whole.folds[first_rank:end_rank] != self._group
        nodes, labels = nodes[is_known], labels[is_known]

        # A fold misses its own share of the labels. Scaled up, the rest sum to as much on average.
        folds, step = self._settings.label_folds, self._sizing.segment_rows
        weight = 1.0 if self._group == NO_FOLD else folds / (folds - 1)
        for first in range(0, len(nodes), step):
            piece = slice(first, first + step)
            columns = self._as_columns(labels[piece], weight)
            for position, lane in enumerate(lanes):
                assert lane.index is not None
                values = columns[:, lane.index * lane.columns :][:, : lane.columns].copy()
                fill_slab(values, nodes[piece], self._node_scale, position * lane.columns, slab)

    def _as_columns(self, labels: NDArray[Any], weight: float) -> NDArray[np.float32]:
        if labels.ndim == 1:
            labels = labels[:, None] == self._whole.ingest.outcome.facts["label_values"]
        columns = np.full((len(labels), labels.shape[1] + 1), weight, np.float32)
        columns[:, :-1] *= labels
        return columns

    def _segment_offsets(self, block: int, rows: NDArray[np.int64]) -> list[int]:
        """Every group's are cut at the same nodes, so that the bundle can take one at a time."""
        every_target = np.flatnonzero(self._whole.group_of[self._csr.rows(block)] != NO_ROW)
        cuts = every_target[:: self._sizing.segment_rows][1:]
        return [0, *np.searchsorted(rows, cuts).tolist(), len(rows)]
