"""A sample of the seen nodes, to compare one by one with their namesakes in another bundle."""

import json
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from hopmill.bundle import NO_LABEL, Bundle
from hopmill.wording import show
from trainer.data.names import class_columns
from trainer.data.rows import Rows, fixed_sample
from trainer.data.tables import as_lists, as_matrix, read_columns
from trainer.runs.training_data.drift import Moved

MOST_NODES = 1000
MOST_COLUMNS = 256
LEAST_NODES = 10  # Fewer can be alike, or unlike, by chance.
LEAST_NODES_FOR_SWAPS = 30
ALIKE, SAME = 0.5, 0.9  # Rank correlations.

Matrix = NDArray[Any]  # (nodes, columns)


@dataclass(frozen=True)
class Pairs:
    """Each of these is (in training, now), with a row for each node that both have."""

    column_names: list[str]
    features: tuple[Matrix, Matrix]
    degrees: tuple[Matrix, Matrix]
    labels: tuple[Matrix, Matrix]

    def are_other_nodes(self, has_ids: bool) -> bool:
        """Features, degrees and labels each have a vote, as a later export may change any one.

        A tie says that they are the same nodes: a score is safer on too few than on seen ones.
        Ids that the user gave are doubted only if the labels speak against them too.
        """
        by_label = _likeness(*self.labels)
        if has_ids and (by_label is None or by_label >= ALIKE):
            return False
        likenesses = _likeness(*self.features), _likeness(*self.degrees), by_label
        votes = [likeness < ALIKE for likeness in likenesses if likeness is not None]
        return 2 * sum(votes) > len(votes)

    def swapped_columns(self) -> list[Moved]:
        """Two columns with one distribution can change places, and leave no other trace."""
        then, now = self.features
        if len(then) < LEAST_NODES_FOR_SWAPS:
            return []
        # In a column that is nearly all one value, the few other nodes could agree by chance.
        is_varied = (then != np.median(then, axis=0)).sum(axis=0) >= LEAST_NODES_FOR_SWAPS
        likeness = _unit_ranks(now).T @ _unit_ranks(then)
        took_over = (likeness > SAME) & is_varied & (likeness.diagonal() < ALIKE)[:, None]
        # Both ways round, since "last week's sum" rightly holds what "this week's sum" held.
        names = self.column_names
        return [
            Moved(names[column], f"it has changed places with {show(names[other])}")
            for column, other in np.argwhere(took_over & took_over.T)
        ]


def sample_table(bundle: Bundle, rows: Rows, ids: pa.Array) -> pa.Table:
    """Its metadata names the entries of `features` and of `labels`."""
    columns = _some_of(bundle.manifest.feature_names)
    classes = _some_of([str(name) for name in bundle.manifest.classes])
    labels = class_columns(bundle.array("labels")[rows], bundle.manifest.classes, classes)
    values = {
        "id": ids,
        "degree": bundle.array("degree")[rows],
        "features": as_lists(read_columns(bundle, rows, columns)),
        "labels": as_lists(labels),
    }
    return pa.table(
        values, metadata={"features": json.dumps(columns), "labels": json.dumps(classes)}
    )


def pair_up(sample: pa.Table, bundle: Bundle, rows: Rows) -> Pairs:
    """The bundle's `rows` have the ids of the sample's nodes, in order."""
    names = sample.schema.metadata
    columns, classes = json.loads(names[b"features"]), json.loads(names[b"labels"])
    labels = class_columns(bundle.array("labels")[rows], bundle.manifest.classes, classes)
    has_label = labels[:, 0] != NO_LABEL
    return Pairs(
        columns,
        features=(as_matrix(sample["features"]), read_columns(bundle, rows, columns)),
        degrees=(sample["degree"].to_numpy()[:, None], bundle.array("degree")[rows, None]),
        labels=(as_matrix(sample["labels"])[has_label], labels[has_label]),
    )


def _some_of(names: list[str]) -> list[str]:
    return [names[place] for place in fixed_sample(np.arange(len(names)), MOST_COLUMNS)]


def _likeness(then: Matrix, now: Matrix) -> float | None:
    """The mean rank correlation of the columns that vary in both. None if there is too little."""
    if len(then) < LEAST_NODES:
        return None
    then, now = _unit_ranks(then), _unit_ranks(now)
    varies = then.any(axis=0) & now.any(axis=0)
    return float((then * now).sum(axis=0)[varies].mean()) if varies.any() else None


def _unit_ranks(values: Matrix) -> NDArray[np.float64]:
    """Each column's ranks, centred and of length 1: the product of two is their correlation.

    Ranks are the same however a column is scaled. Tied values share their mean rank.
    """
    ranks = np.empty(values.shape)
    for column, out in zip(values.T, ranks.T, strict=True):
        ordered = np.sort(column)
        out[:] = ordered.searchsorted(column) + ordered.searchsorted(column, "right") - len(column)
    return np.asarray(ranks / np.linalg.norm(ranks, axis=0).clip(min=1))
