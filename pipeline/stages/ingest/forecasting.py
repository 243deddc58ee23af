"""The graph that a forecast plans from, with stand-ins for the files that it cannot open."""

from dataclasses import dataclass, replace
from typing import Any

from numpy.typing import NDArray

from hopmill.columns import Preparation
from pipeline.catalog import KNOWN_DATASETS
from pipeline.dataset import Dataset
from pipeline.sources.archives import INFLATING_BYTES
from pipeline.sources.base import Access, ArraySource, RawGraph, Table
from pipeline.sources.npy import array_access
from pipeline.sources.synthetic import SyntheticSource

GUESSED_CLASSES = 15


@dataclass
class Unread(Table):
    columns: int
    name: str = "a stand-in"
    is_packed: bool = False  # It stands for a compressed array of float32.

    def read(self, start: int, stop: int) -> NDArray[Any]:
        raise NotImplementedError

    def read_bytes(self, rows: int) -> int:
        return 8 * rows * self.columns + INFLATING_BYTES * self.is_packed

    def access(self, block_rows: int, lane_columns: int) -> Access | None:
        return array_access(self.columns, 4, is_compressed=True) if self.is_packed else None

    def stream(self, row: int) -> str | None:
        return self.name if self.is_packed else None


def expected_graph(dataset: Dataset, like: Preparation | None) -> RawGraph:
    """Of any dataset but a user's own tables that are at hand."""
    source, shape = dataset.source, dataset.shape
    known = KNOWN_DATASETS.get(dataset.settings_name)
    if isinstance(source, SyntheticSource):
        count = source.spec.classes
    else:
        count = known.counts.classes if known else max(shape.label_columns, GUESSED_CLASSES)
    if isinstance(source, ArraySource) and not dataset.has_catalog_shape:
        return replace(source.graph, classes=source.graph.classes or list(range(count)))
    feature_names = [column.name for column in like.columns] if like else None
    if feature_names is not None:
        shape = replace(shape, features=len(feature_names))
    is_packed = known is not None and known.has_packed_arrays
    # As if from two tables, since joining them takes more memory.
    widths = [shape.features] if is_packed else [shape.features // 2, (shape.features + 1) // 2]
    return RawGraph(
        shape,
        edges=Unread(2, is_packed=is_packed),
        features=[Unread(width, is_packed=is_packed) for width in widths if width],
        labels=Unread(shape.label_columns),
        split=None,
        counts_from="an estimate",
        feature_names=feature_names,
        classes=list(range(count)),
    )
