"""What a run remembers of the data that it learned from, and how another bundle compares with it.

A run keeps this in its own folder, since its bundle may be replaced by the next export's.
"""

import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from hopmill.bundle import IDS_NAME, Bundle, Split, has_label
from hopmill.errors import InputError
from hopmill.files import replacing
from hopmill.wording import show
from trainer.data.matching import Names, as_numbers, class_columns
from trainer.data.rows import Rows, fixed_places, fixed_sample, read_columns, read_ids, read_times
from trainer.runs import drift
from trainer.runs.folder import Run, RunRecord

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
Traits = dict[str, Matrix]  # The features, degree and labels of some nodes.


class Comparison(NamedTuple):
    """A bundle, beside the one that a model was trained on. None means that it is not known."""

    uses: Uses | None
    moved: list[drift.Moved] | None
    notes: list[str]  # For the user.


class TrainingData(NamedTuple):
    """Each table is a Parquet file of its name."""

    nodes: pa.Table  # Those whose labels the model has seen: `id` and `used_for`.
    sample: pa.Table  # Some of them. Its metadata names the entries of `features` and `labels`.
    columns: pa.Table
    degrees: pa.Table

    @classmethod
    def of(cls, bundle: Bundle, record: RunRecord | None) -> Self:
        """With no run's record, of a training with the defaults."""
        uses, ids = uses_in_training(bundle, record), _row_keys(bundle)
        rows = np.flatnonzero(uses)
        nodes = pa.table({"id": ids.take(rows), "used_for": SPLIT_NAMES.take(uses[rows])})

        rows, manifest = fixed_sample(rows, MOST_NODES), bundle.manifest
        columns, classes = _some_of(manifest.feature_names), _some_of(manifest.classes)
        traits = _traits(bundle, rows, columns, classes)
        sample = pa.table(
            {"id": _as_text(ids.take(rows)), "degree": traits["degree"][:, 0]}
            | {key: drift.as_lists(traits[key]) for key in ("features", "labels")},
            metadata={"features": json.dumps(columns), "labels": json.dumps(classes)},
        )
        return cls(nodes, sample, *drift.summarise(bundle))

    def save(self, run: Run) -> None:
        for name, table in self._asdict().items():
            with replacing(run.training_data_path(name)) as file:
                pq.write_table(table, file, compression="zstd", write_page_checksum=True)

    @classmethod
    def recall(cls, run: Run) -> Self | None:
        """From the run's folder or, if its record is missing or damaged, from its bundle."""
        with suppress(OSError, pa.ArrowException):
            return cls(*(_read_table(run.training_data_path(name)) for name in cls._fields))
        with suppress(InputError):
            return cls.of(run.open_bundle(None), run.record())
        return None

    def compare(self, bundle: Bundle) -> Comparison:
        """The seen nodes are found again by id, and the sample shows if they are the same ones."""
        ids, uses = _row_keys(bundle), np.zeros(bundle.num_rows, np.int8)
        rows, places = _matches(ids, self.nodes["id"])
        uses[rows] = pc.index_in(self.nodes["used_for"].take(places), SPLIT_NAMES).to_numpy()

        sampled, places = _matches(ids.take(rows), self.sample["id"])
        sample, names = self.sample.take(places), self.sample.schema.metadata
        columns, classes = json.loads(names[b"features"]), json.loads(names[b"labels"])
        then = {key: drift.as_matrix(sample[key]) for key in ("features", "labels")}
        then["degree"] = sample["degree"].to_numpy()[:, None]
        now = _traits(bundle, rows[sampled], columns, classes)
        has_ids, swapped, notes = IDS_NAME in bundle.manifest.files, [], []
        if _are_mere_numbers(ids.take(rows), bundle) and _are_other_nodes(then, now, has_ids):
            uses[:] = Split.NONE
            notes.append(
                f"The nodes of {bundle.path} are numbered like those of training, but are unlike "
                "them, so they count as new nodes. If they are the same ones in another order, "
                "give both exports ids that stay with their nodes."
            )
        else:
            swapped = _swapped_columns(then["features"], now["features"], columns)
        # A swap explains whatever else has moved in its two columns.
        moves = *drift.moves_in(bundle, self.columns, self.degrees), *swapped
        if moved := list({move.column: move for move in moves}.values()):
            notes.append(drift.describe_moves(bundle.path, moved))
        return Comparison(uses, moved, notes)


def compare_with_training(run: Run, bundle: Bundle) -> Comparison:
    record, offered = run.record(), bundle.manifest.checksums
    uses = uses_in_training(bundle, record)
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


def uses_in_training(bundle: Bundle, record: RunRecord | None) -> Uses:
    """What a training on this very bundle uses each row for."""
    uses = np.zeros(bundle.num_rows, np.int8)
    scored_nodes = record.settings["scored_nodes"] if record else None
    uses[fixed_sample(bundle.labelled_rows(Split.VALID), scored_nodes)] = Split.VALID
    uses[bundle.labelled_rows(Split.TRAIN)] = Split.TRAIN
    if record and record.refit:
        uses[has_label(bundle.array("labels"))] = Split.TRAIN
    return uses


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


def _row_keys(bundle: Bundle) -> pa.Array:
    """What a row is found again by. A node at another time has another label, and is a new row."""
    ids = read_ids(bundle)
    if not bundle.manifest.is_timed:
        return ids
    if pa.types.is_timestamp((times := read_times(bundle)).type):
        times = times.view(pa.int64())
    text = pa.large_string()
    return pc.binary_join_element_wise(_as_text(ids), times.cast(text), pa.scalar(" at ", text))


def _read_table(path: Path) -> pa.Table:
    with pq.ParquetFile(path, page_checksum_verification=True) as file:
        return file.read()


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


def _some_of(names: Names) -> list[str]:
    return [str(names[place]) for place in fixed_places(len(names), MOST_COLUMNS)]


def _traits(bundle: Bundle, rows: Rows, columns: list[str], classes: list[str]) -> Traits:
    """With no classes, the labels are a regression's."""
    labels, offered = bundle.array("labels")[rows], bundle.manifest.classes
    return {
        "features": read_columns(bundle, rows, columns),
        "degree": bundle.array("degree")[rows, None],
        "labels": (
            class_columns(labels, offered, classes) if classes else as_numbers(labels)[:, None]
        ),
    }


def _are_other_nodes(then: Traits, now: Traits, has_ids: bool) -> bool:
    """Features, degrees and labels each have a vote, as a later export may change any one.

    A tie says that they are the same nodes: a score is safer on too few than on seen ones.
    Ids that the user gave are doubted only if the labels speak against them too.
    """
    is_labelled = has_label(now["labels"])
    by_label = _likeness(then["labels"][is_labelled], now["labels"][is_labelled])
    if has_ids and (by_label is None or by_label >= ALIKE):
        return False
    likenesses = *(_likeness(then[key], now[key]) for key in ("features", "degree")), by_label
    votes = [likeness < ALIKE for likeness in likenesses if likeness is not None]
    return 2 * sum(votes) > len(votes)


def _swapped_columns(then: Matrix, now: Matrix, names: list[str]) -> list[drift.Moved]:
    """Two columns with one distribution can change places, and leave no other trace."""
    if len(then) < LEAST_NODES_FOR_SWAPS:
        return []
    # In a column that is nearly all one value, the few other nodes could agree by chance.
    is_varied = (then != np.median(then, axis=0)).sum(axis=0) >= LEAST_NODES_FOR_SWAPS
    likeness = _unit_ranks(now).T @ _unit_ranks(then)
    took_over = (likeness > SAME) & is_varied & (likeness.diagonal() < ALIKE)[:, None]
    # Both ways round, since "last week's sum" rightly holds what "this week's sum" held.
    return [
        drift.Moved(names[column], f"it has changed places with {show(names[other])}")
        for column, other in np.argwhere(took_over & took_over.T)
    ]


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
