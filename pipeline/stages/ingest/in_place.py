"""Features that are read from the user's Zarr array, where its chunks allow, and not copied."""

import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from hopmill.columns import Preparation
from pipeline.dataset import Dataset
from pipeline.engine.arrays import ArrayLayout, StoredArray
from pipeline.engine.builds import Build
from pipeline.sources.base import ArraySource
from pipeline.sources.zarr_group import IN_PLACE_BYTES, ZarrSource, ZarrTable
from pipeline.stages.ingest.given import numbered_names
from pipeline.stages.ingest.settings import IngestSettings

# The budget has room for one such read, beside what each task holds.
_one_at_a_time = threading.Lock()


def can_stay_in_place(
    dataset: Dataset, layout: ArrayLayout, settings: IngestSettings, like: Preparation | None
) -> bool:
    """Whether reading a block of one lane reads little else, and gives what a copy would hold."""
    source = dataset.source
    if not isinstance(source, ZarrSource) or dataset.is_remote or not source.graph.features:
        return False
    table, (width,) = source.graph.features[0], layout.row_shape
    assert isinstance(table, ZarrTable)
    return (
        settings.missing_features == "error"
        and not settings.encode
        and not settings.edge_counts
        and (like is None or [each.name for each in like.columns] == numbered_names(table.columns))
        and table.chunk_columns <= width
        and table.chunk_rows <= 2 * layout.block_rows
        and table.read_bytes(layout.block_rows, width) <= IN_PLACE_BYTES
    )


def ingested_features(dataset: Dataset, ingest: Build) -> StoredArray:
    stored = ingest.array("features")
    return InPlaceFeatures.of(stored, dataset) if ingest.outcome.facts["in_place"] else stored


@dataclass(frozen=True)
class InPlaceFeatures(StoredArray):
    """Has a checksum for each chunk, as any array has, and no files."""

    dataset: Dataset

    @classmethod
    def of(cls, stored: StoredArray, dataset: Dataset) -> "InPlaceFeatures":
        return cls(stored.path, stored.layout, stored.records, dataset)

    def _write_file(self, path: Path, rows: NDArray[Any]) -> None:
        pass

    def _read_rows(self, block: int, lane: int, first: int, out: NDArray[Any]) -> bool:
        source, width = self.dataset.require_source(), out.shape[1]
        assert isinstance(source, ArraySource)
        table = source.graph.features[0]
        assert isinstance(table, ZarrTable)
        with _one_at_a_time:
            values = table.read(*self.layout.bounds(block), slice(lane * width, (lane + 1) * width))
            out[:, : values.shape[1]], out[:, values.shape[1] :] = values, 0
        return True

    def absent_chunks(self) -> list[Path]:
        return []
