"""What was fitted to an export's columns. A bundle records it, and `--like` applies it again."""

import re
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field

from hopmill.history import History

ENCODE = "ingest.encode"
MISSING_FEATURES = "ingest.missing_features"
# The features that ingest adds. They come from no column, and nothing is fitted to them.
COUNT_NAMES = ("incoming_rows", "outgoing_rows")
DIRECTIONS = ("out", "in")  # Of an edge, for the node at its source and for that at its target.
MISSING_WORD = "(missing)"


def random_feature_names(seed: int, count: int) -> list[str]:
    """With the seed in the names, a model refuses features from another."""
    return [f"random{seed}[{column}]" for column in range(count)]


def is_random(name: str) -> bool:
    return re.fullmatch(r"random\d+\[\d+\]", name) is not None


def type_mask(node_type: str) -> str:
    """The name of the feature that marks the type's nodes. A graph's only type may have none."""
    return f"type={node_type or 'node'}"


def count_name(relation: str, direction: str) -> str:
    return f"{relation}.{direction}.count"


def statistic_names(relation: str, direction: str, column: str) -> list[str]:
    return [f"{relation}.{direction}.{column}.{each}" for each in ("sum", "mean", "min", "max")]


class Curve(BaseModel, frozen=True):
    """A rising map of a column's numbers: straight between its points, and flat beyond them.

    A logarithmic one is the inverse hyperbolic sine, with its 0 and its 1 at the two given points.
    """

    kind: Literal["rescaled", "ranked", "logarithmic"]
    given: list[float]
    encoded: list[float]


class Vocabulary(BaseModel, frozen=True):
    """How a column of categories or text becomes 0/1 features."""

    column: str
    kind: Literal["categorical", "text"]
    words: list[str]  # Each has a feature of its own.
    shared: int  # The features after those. A hash gives one of them to any other word.

    @property
    def names(self) -> list[str]:
        others = [f"(other {place + 1})" for place in range(self.shared)]
        values = [*self.words, *(["(other)"] if self.shared == 1 else others)]
        mark = "=" if self.kind == "categorical" else ":"
        return [f"{self.column}{mark}{value}" for value in values]


class Column(BaseModel, frozen=True):
    """How a column becomes a feature: it is filled, held within its limits, and then mapped."""

    name: str
    fill: float | None = None  # For a missing value. With none, that is an error.
    limits: tuple[float, float] | None = None
    curve: Curve | None = None
    # The fill that `missing_features=mean` gives, even if this export had another setting.
    mean: float | None = None
    # The fingerprint of a bundle that recorded no mean, if this one was worked out from its rows.
    mean_of_bundle: str | None = None
    # The 0/1 feature that marks the nodes that have this column. Other nodes hold 0.
    mask: str | None = None
    flag_of: str | None = None  # It is 1 where the column of this name is missing.
    of_edges: bool = False  # It is a statistic of the node's edges.
    of_both_ends: bool = False  # It counts them all, whether its name says `in` or `out`.
    vocabulary: Vocabulary | None = None  # On the last of the features that it makes.
    history: History | None = None  # If it is made for each timed row, and not by ingest.


def unrecorded_columns(feature_names: list[str], settings: dict[str, Any]) -> list[Column]:
    """Those of a bundle from Hopmill 0.1, as far as its settings tell them."""
    counts = len(COUNT_NAMES) * settings.get("ingest.edge_counts", False)
    names = feature_names[: len(feature_names) - counts]
    if names == random_feature_names(settings.get("ingest.seed", 0), len(names)):
        return []
    missing = settings.get(MISSING_FEATURES, "error")
    fill = None if missing in ("error", "mean") else missing
    return [Column(name=name, fill=fill) for name in names]


class Numbering(BaseModel, frozen=True):
    """What a table's ids are: rows, with no column of ids; a column that counts; or names."""

    kind: Literal["rows", "counting", "names"]
    # If they count, an id of another export is the same node only if these edges are the same.
    largest_id: int = 0
    edges_fingerprint: int = 0  # Of the edges at the predicted type. With 0, none are known.


class KnownNodes(BaseModel, frozen=True):
    """Describes the rows that hopmill/known_nodes.py reads."""

    fingerprint: str
    rows: int
    graph_nodes: int
    task: str
    classes: list[int] | list[str]
    folds: int = 0  # None were drawn for a bundle that has no label hops.
    numbering: Numbering | None = None
    path: Path | None = Field(default=None, exclude=True)  # A run's file, or a bundle.

    @property
    def label_columns(self) -> int:
        return len(self.classes) if self.task == "multilabel" else 1


class Preparation(BaseModel, frozen=True):
    """All that it takes to prepare another export as one bundle was prepared."""

    format_version: Literal[1] = 1
    kind: Literal["hops", "subgraphs"]
    settings: dict[str, Any]
    columns: list[Column]  # In the order of the features. Random ones and counts come after these.
    node_types: list[str] = []  # The first has the labels.
    weights: dict[str, str] = {}  # The column of each relation that has them.
    label_hops: int | None = None  # How many a hops bundle had, which `auto` does not tell.
    known_nodes: KnownNodes | None = None  # If they have ids.

    @property
    def vocabularies(self) -> dict[str, Vocabulary]:
        """By the names of their columns."""
        return {c.vocabulary.column: c.vocabulary for c in self.columns if c.vocabulary}
