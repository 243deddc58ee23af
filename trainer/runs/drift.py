"""Whether a bundle's columns and degrees are distributed as they were in training.

A column is summed up by a few of its values, the cuts, and the count of nodes on each side of each.
Counts mean the same whatever increasing map the pipeline has put a column through, and no extreme
cell can sway them. A move must be both beyond chance and large enough to matter.

The features of a column of categories or text are judged together, as words come and go.
"""

import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from hopmill.bundle import Bundle, Split
from hopmill.layout import BUNDLE_STAGES
from hopmill.wording import show, some
from trainer.data.matching import places_of
from trainer.data.rows import Rows, fixed_places, fixed_sample, read_columns

MOST_ROWS, LEAST_ROWS = 20_000, 256
SAMPLE_BYTES = 1 << 26
QUANTILES = np.linspace(0, 1, 21)
FALSE_ALARMS = 1e-4  # About the chance of one in a whole bundle, however many columns it has.
# The share of nodes that must cross a cut. A normal column does so by moving 0.4 deviations.
LEAST_SHARE = 0.15
# The least change in the mean of log(1 + degree). It is about a tenth of the edges.
LEAST_DEGREE_CHANGE = 0.08
# In standard errors. An edge adds to two degrees, so they vary more than independent draws do.
LEAST_DEGREE_ERRORS = 5.5
LEAST_KNOWN_SHARE = 0.5  # Of a column's known words a node, beside training's.
FAINT_COUNT, LEAST_ACTIVE_SHARE = 1e-3, 0.02  # The first is one edge, ten half-lives ago.
MOST_DESCRIBED = 10

Shares = NDArray[np.float64]
Counts = NDArray[Any]  # Of the nodes that have each word.


class Moved(NamedTuple):
    column: str | None  # None for the degrees.
    how: str


def summarise(bundle: Bundle) -> tuple[pa.Table, pa.Table]:
    """The columns, and the degrees, for two groups of `nodes`: `all`, and those in a `split`.

    A bundle need not have a row for every node, and its labelled nodes are seldom typical.
    """
    groups = _groups(bundle)
    columns = [_summarise_columns(bundle, name, rows) for name, rows in groups.items()]
    degrees = [_summarise_degrees(bundle, name, rows) for name, rows in groups.items()]
    return pa.concat_tables(columns), pa.Table.from_pylist(degrees)


def moves_in(bundle: Bundle, columns: pa.Table, degrees: pa.Table) -> list[Moved]:
    """Against training's summary: the degrees, then the columns from the one that moved most."""
    then, now = {row["nodes"]: row for row in degrees.to_pylist()}, _groups(bundle)
    # Like is compared with like: every node if both have them all, or else those in a split.
    place = 0 if next(iter(then)) == next(iter(now)) else -1
    then_name, (name, rows) = [*then][place], [*now.items()][place]
    # As a log grows its statistics move, and the rows of now are of other nodes than the past's.
    if bundle.manifest.is_timed:
        moves = _silence(bundle, rows)
    else:
        moves = _degree_moves(then[then_name], _summarise_degrees(bundle, name, rows))
    summary = columns.filter(pc.field("nodes") == then_name)
    # A mask says only what kind of node a row is.
    apart = bundle.manifest.masks.union(*(names for _, names in bundle.manifest.vocabularies))
    apart |= {column.name for column in bundle.manifest.columns or () if column.history}
    if len(numbers := summary.filter(~pc.field("column").isin(pa.array(apart, pa.string())))):
        moves += _column_moves(numbers, bundle, rows)
    return moves + _vocabulary_moves(summary, bundle, rows)


def describe_moves(bundle: Path, moves: list[Moved]) -> str:
    lines = [f"Warning: {bundle} differs from the training data, so its scores may be wrong."]
    for column, how in moves[:MOST_DESCRIBED]:
        subject = "The degrees have" if column is None else f"The column {show(column)} has"
        lines.append(f"  {subject} moved: {how}.")
    if others := [show(str(move.column)) for move in moves[MOST_DESCRIBED:]]:
        lines.append(f"  So have {some(others, 40)}.")
    return "\n".join([*lines, "Check the export. If it is right, train again on it."])


def _groups(bundle: Bundle) -> dict[str, Rows]:
    """A sample of each group that the bundle has. Where they are the same, only `all`."""
    manifest, split, groups = bundle.manifest, bundle.array("split"), {}
    row_bytes = 4 * len(manifest.feature_names)
    most = min(max(SAMPLE_BYTES // row_bytes, LEAST_ROWS), MOST_ROWS)
    # With node types, `all` are those of the labelled type.
    has_all = manifest.settings.get(f"{BUNDLE_STAGES[manifest.kind]}.rows") == "all"
    nodes = len(split) if has_all else manifest.num_nodes
    if len(split) == nodes:
        groups["all"] = fixed_places(len(split), most)
    if 0 < np.count_nonzero(split != Split.NONE) < nodes:
        groups["split"] = fixed_sample(np.flatnonzero(split != Split.NONE), most)
    return groups


def _summarise_degrees(bundle: Bundle, name: str, rows: Rows) -> dict[str, Any]:
    if bundle.manifest.kind == "hops" and bundle.manifest.settings["inductive"]:
        # A training row's degree counts only training nodes, so it would follow the split.
        rows = rows[bundle.array("split")[rows] != Split.TRAIN]
    degrees = bundle.array("degree")[rows] if len(rows) else np.zeros(1)
    return {
        "nodes": name,
        "count": len(rows),
        "mean": float(degrees.mean()),
        "isolated_share": float(np.mean(degrees == 0)),
        "log_mean": float(np.log1p(degrees).mean()),  # A few hubs would decide the plain mean.
        "log_variance": float(np.log1p(degrees).var()),
    }


def _degree_moves(then: dict[str, Any], now: dict[str, Any]) -> list[Moved]:
    if not (then["count"] and now["count"]):
        return []
    variance = max(then["log_variance"], now["log_variance"])
    error = math.sqrt(variance * (1 / then["count"] + 1 / now["count"]))
    change = now["log_mean"] - then["log_mean"]
    if abs(change) <= max(LEAST_DEGREE_CHANGE, LEAST_DEGREE_ERRORS * error):
        return []
    how = (
        f"a node has {now['mean']:,.2f} neighbours as a mean and {now['isolated_share']:.0%} have "
        f"none, against {then['mean']:,.2f} and {then['isolated_share']:.0%} in training. "
    )
    cause = "Edges may be missing" if change < 0 else "It may hold edges that training's did not"
    return [Moved(None, how + cause)]


def _silence(bundle: Bundle, rows: Rows) -> list[Moved]:
    """Whether the log seems to end long before the rows' times."""
    columns = bundle.manifest.columns or ()
    counts = [
        c.name
        for c in columns
        if c.history and c.history.half_life and c.history.statistic == "count"
    ]
    if (
        not counts
        or (read_columns(bundle, rows, counts) > FAINT_COUNT).any(axis=1).mean()
        > LEAST_ACTIVE_SHARE
    ):
        return []
    return [Moved(None, "hardly any row has a recent edge. One mistyped time can put now far off")]


def _summarise_columns(bundle: Bundle, name: str, rows: Rows) -> pa.Table:
    """The first cut is the median. The others are quantiles of the values that differ from it.

    So a column that is nearly all zeros still has cuts among its other values.
    """
    values = _sorted_columns(bundle, rows, bundle.manifest.feature_names)
    cuts = np.empty((len(values), 1 + len(QUANTILES)))
    for column, out in zip(values, cuts, strict=True):
        out[:] = median = column[len(column) // 2]
        if len(others := column[column != median]):
            out[1:] = others[np.rint(QUANTILES * (len(others) - 1)).astype(int)]
    return pa.table(
        {
            "nodes": [name] * len(values),
            "column": bundle.manifest.feature_names,
            "count": np.full(len(values), len(rows)),
            "rounding": np.full(len(values), _rounding(bundle)),
            "cuts": as_lists(cuts),
            "below": as_lists(_count(values, cuts, "left")),
            "up_to": as_lists(_count(values, cuts, "right")),
        }
    )


def _column_moves(summary: pa.Table, bundle: Bundle, rows: Rows) -> list[Moved]:
    names, then_count = summary["column"].to_pylist(), summary["count"][0].as_py()
    values, cuts = _sorted_columns(bundle, rows, names), as_matrix(summary["cuts"])
    # Many nodes may share a value, and rounding must not take them all across a cut.
    rounding = max(summary["rounding"][0].as_py(), _rounding(bundle))
    typical = np.median(np.abs(cuts), axis=1, keepdims=True)
    slack = rounding * np.maximum(np.abs(cuts), rounding * typical)

    # Each is (2, columns, cuts): the share of nodes below each cut, and the share above it.
    below, up_to = as_matrix(summary["below"]), as_matrix(summary["up_to"])
    then = np.stack([below, then_count - up_to]) / then_count
    below, up_to = _count(values, cuts - slack, "left"), _count(values, cuts + slack, "right")
    now = np.stack([below, len(rows) - up_to]) / len(rows)

    # A move leaves more nodes on one side of some cut. In a sparse column few nodes can move at
    # all, so the growth is measured against the share that differs from the median.
    can_move = np.maximum(then[..., 0].sum(axis=0), now[..., 0].sum(axis=0))
    is_large = now - then > LEAST_SHARE * can_move[:, None]
    evidence = np.where(is_large, _g_statistic(then, then_count, now, len(rows)), 0)
    # By chance, one comparison's G passes g with a probability of about exp(-g / 2) at most.
    least_evidence = 2 * math.log(evidence.size / FALSE_ALARMS)

    moves, strongest = [], evidence.max(axis=(0, 2))
    for column in np.argsort(-strongest)[: np.count_nonzero(strongest > least_evidence)]:
        side, cut = np.unravel_index(evidence[:, column].argmax(), evidence[:, column].shape)
        how = (
            f"{now[side, column, cut]:.1%} of its stored values are {('below', 'above')[side]} "
            f"{cuts[column, cut]:.6g}, against {then[side, column, cut]:.1%} in training"
        )
        if values[column, 0] == values[column, -1]:
            how = "its values are now all the same"
        moves.append(Moved(names[column], how))
    return moves


def _vocabulary_moves(summary: pa.Table, bundle: Bundle, rows: Rows) -> list[Moved]:
    """A new word, or one that has vanished, is no move by itself."""
    if not (vocabularies := bundle.manifest.vocabularies):
        return []
    names, nodes = summary["column"].to_pylist(), summary["count"][0].as_py()
    # How many nodes have each feature. The first cut is its median, which is 0 or 1.
    median, below, up_to = (as_matrix(summary[key])[:, 0] for key in ("cuts", "below", "up_to"))
    then = nodes - np.where(median > 0, below, up_to)
    now = np.count_nonzero(read_columns(bundle, rows, names), axis=0)
    moves, least_evidence = [], 2 * math.log(len(names) / FALSE_ALARMS)
    for vocabulary, features in vocabularies:
        if known := places_of(features[: len(vocabulary.words)], names):
            how = _scarcity(then[known], nodes, now[known], len(rows), least_evidence)
            how = how or _other_shares(vocabulary.words, then[known], now[known], least_evidence)
            moves += [Moved(vocabulary.column, how)] if how else []
    return moves


def _scarcity(
    then: Counts, then_nodes: int, now: Counts, now_nodes: int, least_evidence: float
) -> str | None:
    """Whether the known words have become scarce, as when an export spells them another way."""
    then_known, now_known, words = then.sum() / then_nodes, now.sum() / now_nodes, len(then)
    evidence = _g_statistic(
        then_known / words, then_nodes * words, now_known / words, now_nodes * words
    )
    if now_known >= LEAST_KNOWN_SHARE * then_known or evidence <= least_evidence:
        return None
    return (
        f"a node has {now_known:.2f} values that the model knows as a mean, against "
        f"{then_known:.2f} in training"
    )


def _other_shares(words: list[str], then: Counts, now: Counts, least_evidence: float) -> str | None:
    """Among the words that both have, so that those which come and go change no share."""
    if not len(in_use := np.flatnonzero((then > 0) & (now > 0))):
        return None
    then_total, now_total = then[in_use].sum(), now[in_use].sum()
    then, now = then[in_use] / then_total, now[in_use] / now_total
    evidence = _g_statistic(then, then_total, now, now_total) * (abs(now - then) > LEAST_SHARE)
    if evidence[word := evidence.argmax()] <= least_evidence:
        return None
    return (
        f"{now[word]:.1%} of its known values are {show(words[in_use[word]])}, against "
        f"{then[word]:.1%} in training"
    )


def _g_statistic(first: Shares, first_count: int, second: Shares, second_count: int) -> Shares:
    """Twice the log-likelihood ratio of two shares against a common one.

    Unlike a difference in standard errors, it holds for shares near 0 or 1 too.
    """

    def log_likelihood(share: Shares, count: int) -> Shares:
        both = np.stack([share, 1 - share]).clip(min=1e-300)
        return np.asarray(count * (both * np.log(both)).sum(axis=0))

    total = first_count + second_count
    common = (first * first_count + second * second_count) / total
    apart = log_likelihood(first, first_count) + log_likelihood(second, second_count)
    return 2 * (apart - log_likelihood(common, total))


def _sorted_columns(bundle: Bundle, rows: Rows, names: list[str]) -> NDArray[Any]:
    """(columns, rows), each column in ascending order."""
    values = read_columns(bundle, rows, names).T
    values.sort(axis=1)
    return values


def _count(values: NDArray[Any], cuts: NDArray[Any], side: Any) -> NDArray[np.int32]:
    """Each column's values below each of its cuts. With the side "right", those equal to it too."""
    pairs = zip(values, cuts, strict=True)
    return np.array([column.searchsorted(at, side) for column, at in pairs], np.int32)


def _rounding(bundle: Bundle) -> float:
    """The most that storing a value changes it by, as a share of it."""
    is_half = "column_exponent.npy" in bundle.manifest.files
    return float(np.finfo(np.float16 if is_half else np.float32).eps)


def as_lists(matrix: NDArray[Any]) -> pa.Array:
    """A list for each row."""
    return pa.FixedSizeListArray.from_arrays(matrix.ravel(), matrix.shape[1])


def as_matrix(lists: pa.ChunkedArray) -> NDArray[Any]:
    values = lists.combine_chunks().flatten().to_numpy()
    return np.asarray(values).reshape(len(lists), lists.type.list_size)
