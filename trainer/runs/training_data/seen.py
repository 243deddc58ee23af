"""The nodes whose labels a model has seen, in training or in validation, found again by id."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from hopmill.bundle import IDS_NAME, Bundle, Split
from hopmill.errors import InputError
from trainer.data.ids import read_ids
from trainer.data.rows import Rows, fixed_sample
from trainer.runs.training_data.drift import Moved
from trainer.runs.training_data.likeness import MOST_NODES, pair_up, sample_table

Uses = NDArray[np.int8]  # What training used each row's node for: Split.TRAIN, VALID or NONE.

SPLIT_NAMES = pa.array([None, "train", "valid", "test"])  # By a `Split`.
MATCHED_ROWS = 1 << 22  # Ids are compared as text, so many at a time.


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
