"""What a run remembers of the data that it learned from, and how another bundle compares with it.

A run keeps this in its own folder, since its bundle may be replaced by the next export's.
"""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from hopmill.bundle import IDS_NAME, NO_LABEL, Bundle, Split
from hopmill.errors import InputError
from hopmill.wording import show
from trainer.data.matching import class_columns
from trainer.data.rows import Rows, fixed_sample, read_ids
from trainer.data.tables import as_lists, as_matrix, read_columns, read_table, write_table
from trainer.runs import drift
from trainer.runs.drift import Moved
from trainer.runs.folder import Run

# Bundles that agree in these files have the same nodes, labels and split, row for row.
ROW_FILES = ("node_index.npy", IDS_NAME, "labels.npy", "split.npy")
Uses = NDArray[np.int8]  # What training used each row's node for: Split.TRAIN, VALID or NONE.

SPLIT_NAMES = pa.array([None, "train", "valid", "test"])  # By a `Split`.
MATCHED_ROWS = 1 << 22  # Ids are compared as text, so many at a time.
MOST_NODES = 1000
MOST_COLUMNS = 256
LEAST_NODES = 10  # Fewer can be alike, or unlike, by chance.
LEAST_NODES_FOR_SWAPS = 30
ALIKE, SAME = 0.5, 0.9  # Rank correlations.

Matrix = NDArray[Any]  # (nodes, columns)


class Comparison(NamedTuple):
    """A bundle, beside the one that a model was trained on. None means that it is not known."""

    uses: Uses | None
    moved: list[drift.Moved] | None
    notes: list[str]  # For the user.


class TrainingData(NamedTuple):
    """Each table is a Parquet file of its name."""

    nodes: pa.Table
    sample: pa.Table
    columns: pa.Table
    degrees: pa.Table

    @classmethod
    def of(cls, bundle: Bundle, scored_nodes: int | None) -> Self:
        return cls(*summarise(bundle, scored_nodes), *drift.summarise(bundle))

    def save(self, run: Run) -> None:
        for name, table in self._asdict().items():
            write_table(run.training_data_path(name), table)

    @classmethod
    def recall(cls, run: Run) -> Self | None:
        """From the run's folder or, if its record is missing or damaged, from its bundle."""
        with suppress(InputError):
            return cls(*(read_table(run.training_data_path(name)) for name in cls._fields))
        with suppress(InputError):
            return cls.of(run.open_bundle(None), run.record().settings["scored_nodes"])
        return None

    def compare(self, bundle: Bundle) -> Comparison:
        uses, swapped, notes = find_in(bundle, self.nodes, self.sample)
        # A swap explains whatever else has moved in its two columns.
        moves = *drift.moves_in(bundle, self.columns, self.degrees), *swapped
        if moved := list({move.column: move for move in moves}.values()):
            notes.append(drift.describe_moves(bundle.path, moved))
        return Comparison(uses, moved, notes)


def compare_with_training(run: Run, bundle: Bundle) -> Comparison:
    record, offered = run.record(), bundle.manifest.checksums
    uses = uses_in_training(bundle, record.settings["scored_nodes"])
    if record.is_held_by(offered):
        return Comparison(uses, [], [])
    if data := TrainingData.recall(run):
        return data.compare(bundle)
    has_same_rows = all(record.bundle_checksums.get(n) == offered.get(n) for n in ROW_FILES)
    unknown = "whether the inputs are like those of training"
    if not has_same_rows:
        unknown += ", or which of these nodes it was trained on: `test` may include some"
    note = (
        f"Warning: {run.path} has no intact record of its training data, and its own bundle is "
        f"gone or rebuilt. So Hopmill cannot tell {unknown}. A new `trainer fit` keeps that record."
    )
    return Comparison(uses if has_same_rows else None, None, [note])


def is_split_anew(run: Run, bundle: Bundle) -> bool:
    """Whether the checksums, which every run has, show the run's nodes with another split."""
    then, now = run.record().bundle_checksums, bundle.manifest.checksums
    name = next(name for name in (IDS_NAME, "hop_0.npy", "features.npy") if name in then)
    return then[name] == now.get(name) and then["split.npy"] != now["split.npy"]


def uses_in_training(bundle: Bundle, scored_nodes: int | None) -> Uses:
    """What a training on this very bundle uses each row for."""
    uses = np.zeros(bundle.num_rows, np.int8)
    uses[bundle.labelled_rows(Split.TRAIN)] = Split.TRAIN
    uses[fixed_sample(bundle.labelled_rows(Split.VALID), scored_nodes)] = Split.VALID
    return uses


def summarise(bundle: Bundle, scored_nodes: int | None) -> tuple[pa.Table, pa.Table]:
    """The seen nodes, as `id` and `used_for`; and a sample of them, with their values."""
    uses, ids = uses_in_training(bundle, scored_nodes), read_ids(bundle)
    rows = np.flatnonzero(uses)
    nodes = pa.table({"id": ids.take(rows), "used_for": SPLIT_NAMES.take(uses[rows])})
    sampled = fixed_sample(rows, MOST_NODES)
    return nodes, sample_table(bundle, sampled, _as_text(ids.take(sampled)))


def find_in(
    bundle: Bundle, nodes: pa.Table, sample: pa.Table
) -> tuple[Uses, list[Moved], list[str]]:
    """Each row's use; any columns that the sample shows to be swapped; notes for the user."""
    ids, uses = read_ids(bundle), np.zeros(bundle.num_rows, np.int8)
    rows, places = _matches(ids, nodes["id"])
    uses[rows] = pc.index_in(nodes["used_for"].take(places), SPLIT_NAMES).to_numpy()

    sampled, places = _matches(ids.take(rows), sample["id"])
    pairs = pair_up(sample.take(places), bundle, rows[sampled])
    has_ids = IDS_NAME in bundle.manifest.files
    if _are_mere_numbers(ids.take(rows), bundle) and pairs.are_other_nodes(has_ids):
        note = (
            f"The nodes of {bundle.path} are numbered like those of training, but are unlike "
            "them, so they count as new nodes. If they are the same ones in another order, "
            "give both exports ids that stay with their nodes."
        )
        return np.zeros_like(uses), [], [note]
    return uses, pairs.swapped_columns(), []


def held_out(
    splits: dict[str, Rows], uses: Uses, bundle: Bundle, tell: Callable[[str], None]
) -> dict[str, Rows]:
    """The rows of `valid` and `test` that can be scored honestly. It tells of any left out.

    Nodes that were validated on may be scored as validation nodes, as they were in training.
    """
    kept = {}
    for name, rows in splits.items():
        trained = uses[rows] == Split.TRAIN
        validated = (uses[rows] == Split.VALID) & (name == "test")
        kept[name] = rows[~(trained | validated)]
        if len(kept[name]) == len(rows):
            continue
        reason = f"the model was trained on {trained.sum():,}"
        if validated.any():
            reason += f" and validated on {validated.sum():,}"
        if not len(kept[name]) and (name == "test" or not len(splits.get("test", ()))):
            raise InputError(
                f"None of the {len(rows):,} labelled {name} nodes of {bundle.path} is held out: "
                f"{reason} of them. Give it a split with other {name} nodes, or train on it."
            )
        tell(
            f"Left out {len(rows) - len(kept[name]):,} of the {len(rows):,} labelled {name} nodes, "
            f"as {reason} of them."
        )
    return kept


def _matches(ids: pa.Array, wanted: pa.ChunkedArray) -> tuple[Rows, Rows]:
    """Which of `ids` are among `wanted`, and where. One export's 7 is another's "7"."""
    wanted, found, places = _as_text(wanted), [np.arange(0)], [np.arange(0)]
    for start in range(0, len(ids), MATCHED_ROWS):
        in_wanted = pc.index_in(_as_text(ids.slice(start, MATCHED_ROWS)), wanted)
        found.append(start + np.flatnonzero(in_wanted.is_valid()))
        places.append(in_wanted.drop_null().to_numpy())
    return np.concatenate(found), np.concatenate(places)


def _are_mere_numbers(ids: pa.Array, bundle: Bundle) -> bool:
    """Whether they could be row numbers, from 0 or from 1, which any two graphs have in common."""
    if not len(ids) or not pc.all(pc.match_substring_regex(_as_text(ids), r"^\d{1,18}$")).as_py():
        return False
    return bool(pc.max(_as_text(ids).cast(pa.int64())).as_py() <= bundle.manifest.num_nodes)


def _as_text(ids: pa.Array) -> pa.Array:
    """An export that has been through floats writes 7 as 7.0."""
    return pc.replace_substring_regex(ids.cast(pa.large_string()), r"^(-?\d+)\.0+$", r"\1")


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
