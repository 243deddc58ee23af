"""Hops of the training labels, in which no row holds its own label or any held-out one.

The training nodes fall into folds. Each fold's rows are the hops of the other folds' labels, and
all other rows are those of every training label. So each group of rows is a propagation of its own.
Taking a node's share back out of one common propagation would be cheaper, but the rounding that it
leaves behind still tells the label.

Hop 0 has a column for each class and a last one of ones, on the nodes whose labels are known.

A regression has one column in place of the classes': the label less a centre, over a spread.
Rounding would otherwise erase labels that have a large offset. Each group has its own centre and
spread, from the labels that it may see, and label_scale.npy gives them for each row.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hopmill.bundle import NO_FOLD, Split, has_label
from hopmill.label_scale import centre_and_spread, in_spreads
from pipeline.engine.arrays import StoredArray, ceil_div
from pipeline.engine.budget import Budget
from pipeline.engine.builds import Build
from pipeline.engine.bundle_files import BundleArray
from pipeline.engine.shared import Shared, Workspace
from pipeline.kernels.hashing import fill_folds
from pipeline.stages.bundling import RowSet
from pipeline.stages.ingested import Ingested
from pipeline.stages.neighbor2seq.chains import BundleWork, Demand
from pipeline.stages.neighbor2seq.columns import ColumnSource
from pipeline.stages.neighbor2seq.propagation import Propagation
from pipeline.stages.neighbor2seq.settings import Neighbor2SeqSettings
from pipeline.stages.neighbor2seq.slab import Operator, Slab
from pipeline.stages.targets import Targets

NO_ROW = -2  # The group of a node that is no target.
GROUP_BYTES_PER_NODE = 5  # To say which labels it gives, and which it gets.
LOAD_CHUNKS = 5  # A block of labels, and the lists of its training nodes.
SCALE_SAMPLE_SIZE = 1 << 14


class Folds:
    """Which fold each training node is in, and so which group each of a row set's nodes."""

    def __init__(self, rows: RowSet, count: int) -> None:
        self.count, self.training = count, Targets.of(rows.whole, [Split.TRAIN])
        self.by_rank = Shared(_draw_folds, self.training.total, count)
        if rows.whole.carried_folds == count:
            self.by_rank = Shared(_stored_folds, rows.whole.folds, self.training)
        self.training_blocks = self.training.cut_as(rows.whole.labels.layout)
        self.group_of = Shared(_groups, rows, self.training, self.by_rank)
        # For a regression: a centre and a spread by group. As an index, NO_FOLD is the last.
        self.scales = Shared(_scales, rows.whole, self.training, self.by_rank, count)
        in_folds = self.training.total * (Split.TRAIN in rows.splits)
        sizes = {NO_FOLD: rows.in_whole.total - in_folds} | dict.fromkeys(
            range(count), in_folds / count
        )
        self.expected_sizes = {group: size for group, size in sizes.items() if size}

    def targets(self, group: int) -> Targets:
        group_of = self.group_of
        return Targets(int(self.expected_sizes[group]), Shared(lambda: group_of.get() == group))


def _draw_folds(nodes: int, count: int) -> NDArray[np.int8]:
    fill_folds(count, folds := np.empty(nodes, np.int8))
    return folds


def _stored_folds(folds: StoredArray, training: Targets) -> NDArray[np.int8]:
    return np.asarray(folds.read(0)[training.mask.get()])


def _groups(rows: RowSet, training: Targets, by_rank: Shared[NDArray[np.int8]]) -> NDArray[np.int8]:
    groups = np.where(rows.targets.mask.get(), np.int8(NO_FOLD), np.int8(NO_ROW))
    if rows.graph.view.training:  # Its node i is the training node of rank i.
        groups[: training.total] = by_rank.get()
    elif Split.TRAIN in rows.splits:
        groups[training.mask.get()] = by_rank.get()
    return groups


def _scales(
    whole: Ingested, training: Targets, by_rank: Shared[NDArray[np.int8]], folds: int
) -> NDArray[np.float64]:
    """From an even sample of the training labels, which does not depend on how they are cut."""
    step = max(ceil_div(whole.train_labelled or whole.train, SCALE_SAMPLE_SIZE), 1)
    pieces, ranked, labelled = [], 0, 0
    for labels in _training_labels(whole.labels, training):
        known = np.flatnonzero(has_label(labels))
        chosen = known[-labelled % step :: step]
        pieces.append((labels[chosen], by_rank.get()[ranked + chosen]))
        ranked, labelled = ranked + len(labels), labelled + len(known)
    sample, fold_of = map(np.concatenate, zip(*pieces, strict=True))
    return np.array([centre_and_spread(sample[fold_of != g]) for g in (*range(folds), NO_FOLD)])


def _training_labels(labels: StoredArray, training: Targets) -> Iterator[NDArray[Any]]:
    for block in range(labels.layout.blocks):
        yield labels.read(block)[training.mask.get()[slice(*labels.layout.bounds(block))]]


class LabelColumns(ColumnSource):
    """The labels that one group's rows may see."""

    note = "label_slab_columns"
    hops_setting = "neighbor2seq.label_hops"

    def __init__(self, rows: RowSet, folds: Folds, group: int) -> None:
        self._rows, self._folds, self._group, geometry = rows, folds, group, rows.graph.geometry
        shape = replace(geometry.shape, features=rows.whole.label_hop_columns)
        self.layout, self._labels = replace(geometry, shape=shape).features, rows.whole.labels
        self.blocks, self.reads = self._labels.layout.blocks, [self._labels]
        self.title = "label columns" if group == NO_FOLD else f"fold {group}'s label columns"
        self.shared_bytes = GROUP_BYTES_PER_NODE * rows.whole.shape.nodes

    @property
    def load_bytes(self) -> int:
        return LOAD_CHUNKS * self._rows.graph.geometry.chunk_bytes

    def load(self, slab: Slab, space: Workspace, block: int) -> slice:
        folds, (start, stop) = self._folds, self._labels.layout.bounds(block)
        training = np.flatnonzero(folds.training.mask.get()[start:stop])
        first_rank = sum(folds.training_blocks.sizes.get()[:block])
        ranks = slice(first_rank, first_rank + len(training))
        if self._rows.graph.view.training:
            # The nodes of the other types follow the training nodes there.
            predicted = self._rows.whole.shape.predicted_nodes
            filled = slice(
                ranks.start + max(start - predicted, 0), ranks.stop + max(stop - predicted, 0)
            )
            nodes = np.arange(ranks.start, ranks.stop)
        else:
            filled, nodes = slice(start, stop), training + start
        slab.values[filled] = 0
        labels = self._labels.read(block)[training]
        is_known = has_label(labels) & (folds.by_rank.get()[ranks] != self._group)
        nodes, labels = nodes[is_known], labels[is_known]

        step, width = self.segment_rows, slab.lane_columns
        for piece in (slice(first, first + step) for first in range(0, len(nodes), step)):
            columns = self._as_columns(labels[piece])
            for lane in slab.lanes:
                slab.put(lane, nodes[piece], columns[:, lane * width :][:, :width].copy())
        return filled

    def _as_columns(self, labels: NDArray[Any]) -> NDArray[np.float32]:
        if self._rows.whole.is_regression:
            labels = in_spreads(labels, *self._folds.scales.get()[self._group])[:, None]
        elif labels.ndim == 1:
            labels = labels[:, None] == self._rows.whole.label_values
        # A fold misses its own share of the labels. Scaled up, the rest sum to as much on average.
        weight = 1.0 if self._group == NO_FOLD else self._folds.count / (self._folds.count - 1)
        columns = np.full((len(labels), labels.shape[1] + 1), weight, np.float32)
        columns[:, :-1] *= labels
        return columns


class LabelHops:
    """Of one row set."""

    def __init__(
        self, build: Build, rows: RowSet, prefix: str, settings: Neighbor2SeqSettings, _: Budget
    ) -> None:
        assert settings.label_hops != "auto", "the stage counts them first"
        self._rows, self._hops = rows, settings.label_hops
        self._folds = Folds(rows, settings.label_folds)
        self._propagations = {
            group: Propagation(
                build,
                rows.graph,
                f"{prefix}labels-{'all' if group == NO_FOLD else f'fold{group}'}-",
                LabelColumns(rows, self._folds, group),
                Operator(settings.operator, settings.self_loops),
                settings.label_hops,
                rows.targets,
                partial(self._folds.targets, group),
            )
            for group in self._folds.expected_sizes
        }

    def demands(self, lacking: Mapping[str, BundleWork]) -> list[Demand]:
        hops = [hop for hop in range(1, self._hops + 1) if f"label_hop_{hop}.npy" in lacking]
        return [Demand(each, {hop: {} for hop in hops}) for each in self._propagations.values()]

    def arrays(self) -> dict[str, BundleArray]:
        blocks = self._rows.targets.cut_at(self._rows.graph.csr.row_starts)
        row_shape = (self._rows.whole.label_hop_columns,)
        arrays = {"label_fold.npy": BundleArray.of("int8", (), blocks, lambda b: [self._groups(b)])}
        if self._rows.whole.is_regression:
            arrays["label_scale.npy"] = BundleArray.of(
                "float64", (2,), blocks, self._row_scales, [self._rows.whole.labels]
            )
        for hop in range(1, self._hops + 1):
            by_group = [each.target_rows(hop) for each in self._propagations.values()]
            reads = [stored for array in by_group for stored in array.reads]
            arrays[f"label_hop_{hop}.npy"] = BundleArray.of(
                "float32", row_shape, blocks, partial(self._merge, by_group), reads
            )
        return arrays

    def _groups(self, block: int) -> NDArray[np.int8]:
        """Of the block's targets."""
        groups = self._folds.group_of.get()[self._rows.graph.csr.rows(block)]
        return np.asarray(groups[groups != NO_ROW])

    def _row_scales(self, block: int) -> Iterator[NDArray[np.float64]]:
        yield self._folds.scales.get()[self._groups(block)]

    def _merge(self, by_group: Sequence[BundleArray], block: int) -> Iterator[NDArray[Any]]:
        groups, first = self._groups(block), 0
        for pieces in zip(*(array.produce(block) for array in by_group), strict=True):
            out = np.empty((sum(map(len, pieces)), pieces[0].shape[1]), np.float32)
            for group, piece in zip(self._propagations, pieces, strict=True):
                out[groups[first : first + len(out)] == group] = piece
            first += len(out)
            yield out
