"""How later stages read what ingest has stored."""

from typing import Any, Literal

from pydantic import SkipValidation

from hopmill.bundle import Split
from hopmill.columns import Numbering
from pipeline.dataset import Dataset
from pipeline.engine.arrays import StoredArray
from pipeline.engine.stage import Result
from pipeline.sources.base import Access, GraphShape, Relation
from pipeline.sources.zarr_group import IN_PLACE_BYTES, VALUE_SECONDS
from pipeline.stages.in_place import Encoding, InPlaceFeatures
from pipeline.stages.stored_edges import StoredEdges
from pipeline.stages.stored_rows import TimedRows

COUNTS = ("features", "node_types", "relations", "word_features", "edge_statistics")


class Ingested(Result, frozen=True):
    """A field with a default is one that version 0.1 did not record."""

    shape: GraphShape
    id_type: Literal["string", "int64"] | None = None  # None if the nodes have only their numbers.
    numbering: Numbering | None = None  # Of own tables.
    node_types: dict[str, int] = {}  # Their counts, in the order of their nodes' numbers.
    relations: list[Relation] = []
    is_weighted: bool = False
    dropped_edges: int
    empty_keys: int = 0  # Rows of a relation that give no edge.
    later_edges: int = 0  # Rows that `ingest.as_of` leaves out.
    # With these, the labels, the split and their counts are the rows', and not the nodes'.
    timed_rows: TimedRows | None = None
    reading: dict[str, str] = {}  # What was taken from where, in words.
    keeps_released_settings: bool = False  # See ingest/released.py.

    given_features: int  # In the raw files.
    feature_names: list[str]
    binary_features: bool  # Every value is 0 or 1.
    has_random_features: bool = False
    in_place: bool  # The store has the features' checksums, and the raw files their values.
    access: Access = Access(IN_PLACE_BYTES, VALUE_SECONDS)  # If so. Version 0.1 read only Zarr.
    columns: SkipValidation[list[dict[str, Any]] | None] = None  # The fields of each `Column`.
    curves: dict[str, str] = {}  # The kind of each column's, if it has one.
    left_out_features: list[str] = []
    filled_values: int
    filled_features: list[str] | None = None
    clipped_values: int = 0
    clipped_features: list[str] = []
    giveaways: dict[str, float] = {}  # Columns that all but tell the label, and how much is left.

    is_regression: bool = False  # The labels are then numbers, or NaN, and there are no classes.
    classes: list[int] | list[str]
    label_values: list[int]  # What the array of labels holds for each class.
    unlabelled_nodes: int

    made_split: Literal["all", "valid"] | None  # What the raw files lacked.
    carried_folds: int = 0  # How many the training nodes were in, if --like brought those.
    train: int
    valid: int
    test: int
    train_labelled: int | None = None
    valid_labelled: int | None = None
    test_labelled: int | None = None

    @property
    def counts(self) -> dict[str, int]:
        """For `pipeline plan`."""
        words = (each["vocabulary"] for each in self.columns or [] if "vocabulary" in each)
        counts = (
            self.shape.features,
            max(len(self.node_types), 1),
            max(len(self.relations), 1),
            sum(len(each["words"]) + each["shared"] for each in words),
            sum(len(each.statistic_names) for each in self.relations),
        )
        return dict(zip(COUNTS, counts, strict=True))

    @property
    def has_training_labels(self) -> bool:
        has_labels = bool(self.classes) or self.is_regression
        return has_labels and self.train > 0 and self.train_labelled != 0

    @property
    def label_hop_columns(self) -> int:
        """One for each class, or for the number, and the last for where the labels are known."""
        return (1 if self.is_regression else len(self.classes)) + 1

    @property
    def edges(self) -> StoredArray:
        return self.build.array("edges")

    @property
    def stored_edges(self) -> StoredEdges:
        relations = self.relations or [Relation("edges", self.shape.edges)]
        return StoredEdges(self.build, self.edges.layout, relations, self.is_weighted)

    @property
    def weights(self) -> StoredArray | None:
        """One for each row of `edges`, in the same blocks."""
        return self.stored_edges.weights

    @property
    def labels(self) -> StoredArray:
        return self.build.array("labels")

    @property
    def split(self) -> StoredArray:
        return self.build.array("split")

    @property
    def folds(self) -> StoredArray:
        """Each node's, if they were carried."""
        return self.build.array("folds")

    def features(self, dataset: Dataset) -> StoredArray:
        stored = self.build.array("features")
        if not self.in_place:
            return stored
        columns = self.columns or []
        names = {*self.curves, *(self.filled_features or ()), *self.clipped_features}
        encoding = Encoding(
            is_in_float64=any("fill" in column or "limits" in column for column in columns),
            changed={at: column for at, column in enumerate(columns) if column["name"] in names},
        )
        return InPlaceFeatures.of(stored, dataset, self.access, encoding)

    def nodes_in(self, split: Split) -> int:
        """Of the type that is predicted."""
        in_none = self.shape.predicted_nodes - self.shape.targets
        return (in_none, self.train, self.valid, self.test)[split]
