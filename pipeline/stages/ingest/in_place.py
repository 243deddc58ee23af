"""Decides whether features are read from the user's Zarr array, and not copied."""

from hopmill.columns import Preparation
from pipeline.dataset import Dataset
from pipeline.engine.arrays import ArrayLayout
from pipeline.sources.zarr_group import IN_PLACE_BYTES, ZarrSource, ZarrTable
from pipeline.stages.ingest.given import numbered_names
from pipeline.stages.ingest.settings import IngestSettings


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
