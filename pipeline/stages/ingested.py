"""How later stages read what ingest has stored."""

import threading
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Literal

from numpy.typing import NDArray
from pydantic import SkipValidation

from hopmill.bundle import Split
from pipeline.dataset import Dataset
from pipeline.engine.arrays import StoredArray
from pipeline.engine.stage import Result
from pipeline.sources.base import GraphShape
from pipeline.sources.zarr_group import ZarrSource, ZarrTable

# The budget has room for one read in place, beside what each thread holds.
_one_at_a_time = threading.Lock()


class Ingested(Result, frozen=True):
    """A field with a default is one that version 0.1 did not record."""

    shape: GraphShape
    id_type: Literal["string", "int64"] | None = None  # None if the nodes have only their numbers.
    dropped_edges: int
    reading: dict[str, str] = {}  # What was taken from where, in words.
    keeps_released_settings: bool = False  # See ingest/released.py.

    given_features: int  # In the raw files.
    feature_names: list[str]
    binary_features: bool  # Every value is 0 or 1.
    in_place: bool  # The store has the features' checksums, and the raw files their values.
    columns: SkipValidation[list[dict[str, Any]] | None] = None  # The fields of each `Column`.
    curves: dict[str, str] = {}  # The kind of each column's, if it has one.
    left_out_features: list[str] = []
    filled_values: int
    filled_features: list[str] | None = None
    clipped_values: int = 0
    clipped_features: list[str] = []

    classes: list[int] | list[str]
    label_values: list[int]  # What the array of labels holds for each class.
    unlabelled_nodes: int

    made_split: Literal["all", "valid"] | None  # What the raw files lacked.
    train: int
    valid: int
    test: int
    train_labelled: int | None = None
    valid_labelled: int | None = None
    test_labelled: int | None = None

    @property
    def edges(self) -> StoredArray:
        return self.build.array("edges")

    @property
    def labels(self) -> StoredArray:
        return self.build.array("labels")

    @property
    def split(self) -> StoredArray:
        return self.build.array("split")

    def features(self, dataset: Dataset) -> StoredArray:
        stored = self.build.array("features")
        return InPlaceFeatures.of(stored, dataset) if self.in_place else stored

    def nodes_in(self, split: Split) -> int:
        return (self.shape.nodes - self.shape.targets, self.train, self.valid, self.test)[split]


@dataclass(frozen=True)
class InPlaceFeatures(StoredArray):
    """Read from the user's Zarr array. It has a checksum for each chunk, and no files."""

    dataset: Dataset

    @classmethod
    def of(cls, stored: StoredArray, dataset: Dataset) -> "InPlaceFeatures":
        same = {each.name: getattr(stored, each.name) for each in fields(stored)}
        return replace(cls(dataset=dataset, **same), expected_rows=0)

    def _write_file(self, path: Path, rows: NDArray[Any]) -> None:
        pass

    def _read_rows(self, block: int, lane: int, first: int, out: NDArray[Any]) -> bool:
        source, width = self.dataset.require_source(), out.shape[1]
        assert isinstance(source, ZarrSource)
        table = source.graph.features[0]
        assert isinstance(table, ZarrTable)
        with _one_at_a_time:
            values = table.read(*self.layout.bounds(block), slice(lane * width, (lane + 1) * width))
            out[:, : values.shape[1]], out[:, values.shape[1] :] = values, 0
        return True

    def absent_chunks(self) -> list[Path]:
        return []
