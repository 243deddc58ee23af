"""Whether the features are copied into the store, or stay in the raw files."""

from pipeline.sources.base import Access
from pipeline.stages.base import Context
from pipeline.stages.in_place import InPlaceFeatures
from pipeline.stages.ingest.features import FeatureWriter
from pipeline.stages.ingest.storing import Storing

# Each slab reads whole rows for a few of their columns. Past so many slabs, a copy is quicker.
MOST_PASSES = 8


def in_place(storing: Storing, context: Context, features: FeatureWriter) -> InPlaceFeatures | None:
    """None if they are to be copied."""
    if (access := _access(storing, context, features)) is None:
        return None
    return InPlaceFeatures.of(features.array, context.dataset, access)


def _access(storing: Storing, context: Context, features: FeatureWriter) -> Access | None:
    """How later stages are to read them from the raw files."""
    if not (features.is_as_given and storing.numbers) or context.dataset.is_remote:
        return None
    table, layout = storing.numbers[0].table, features.array.layout
    if (access := table.access(layout.block_rows, layout.row_shape[0])) is None:
        return None

    # A build that was begun goes on as it began.
    if "features" in storing.build.record.freed:
        return access
    if any(unit.startswith("features-") for unit in storing.build.receipts):
        return None

    size_bytes, budget = features.array.expected_bytes, context.budget
    if storing.settings.copy_features or size_bytes <= context.config.store.keep_bytes:
        return None
    passes = size_bytes / max(budget.memory_bytes - budget.baseline_bytes, 1)
    is_read_too_often = access.reads_whole_rows and (passes > MOST_PASSES or budget.processes > 1)
    is_slow = access.is_compressed or is_read_too_often
    return None if is_slow and not context.disk.is_short else access
