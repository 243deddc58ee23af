"""Stand-ins for raw files that a forecast cannot open, or whose rows are yet to be counted."""

from dataclasses import dataclass, replace
from typing import Any

from numpy.typing import NDArray

from pipeline.catalog import KNOWN_DATASETS
from pipeline.dataset import Dataset
from pipeline.engine.arrays import ArrayLayout, ceil_div
from pipeline.engine.budget import Memory
from pipeline.engine.builds import Build, Receipt
from pipeline.engine.phases import Phase, Phases, Plan, units
from pipeline.sources.base import ArraySource, RawGraph, Table
from pipeline.sources.synthetic import SyntheticSource
from pipeline.sources.tables.source import TableSource
from pipeline.stages.ingested import Ingested

GUESSED_CLASSES = 15
CORE_SECONDS_PER_CELL = 1.2e-7
JOINED_BYTES_PER_ROW = 52  # Its id, its node and its number, beside its values.


@dataclass
class _Unread(Table):
    columns: int
    name: str = "a stand-in"

    def read(self, start: int, stop: int) -> NDArray[Any]:
        raise NotImplementedError

    def read_bytes(self, rows: int) -> int:
        return 8 * rows * self.columns


def expected_graph(dataset: Dataset, feature_names: list[str] | None) -> RawGraph:
    source, shape = dataset.source, dataset.shape
    if isinstance(source, SyntheticSource):
        count = source.spec.classes
    elif dataset.settings_name in KNOWN_DATASETS:
        count = KNOWN_DATASETS[dataset.settings_name].counts.classes
    else:
        count = max(shape.label_columns, GUESSED_CLASSES)
    if isinstance(source, ArraySource) and not dataset.has_catalog_shape:
        return replace(source.graph, classes=source.graph.classes or list(range(count)))
    if feature_names is not None:
        shape = replace(shape, features=len(feature_names))
    half = shape.features // 2
    return RawGraph(
        shape,
        edges=_Unread(2),
        # As if from two tables, since joining them takes more memory.
        features=[_Unread(each) for each in (half, shape.features - half) if each],
        labels=_Unread(shape.label_columns),
        split=None,
        counts_from="an estimate",
        feature_names=feature_names,
        classes=list(range(count)),
    )


def from_tables(
    storing: Phases[Ingested], source: TableSource, build: Build, chunk_bytes: int
) -> Phases[Ingested]:
    """Those phases with the readers' memory, after one that stands for all of TableIngest's."""
    from pipeline.stages.ingest.nodes import index_bytes  # Only tables pay for Arrow.
    from pipeline.stages.ingest.stored_text import StoredText
    from pipeline.stages.ingest.tables import text_rows, text_work_bytes

    schema, shape, block_rows = source.schema, source.shape, text_rows(chunk_bytes)
    blocks = ceil_div(shape.nodes if schema.nodes else shape.edges, block_rows)
    ids, cells = (
        StoredText.new(build, name, blocks, ceil_div(shape.nodes, blocks)).arrays
        for name in ("ids", "labels-and-split")
    )
    joined = [columns for columns in schema.node_tables[1:] if columns.id is not None]
    values = sum(each.length or 1 for columns in joined for each in columns.numbers("features"))
    layout = ArrayLayout.whole(
        "uint8", shape.nodes * (len(joined) * JOINED_BYTES_PER_ROW + 8 * values) + 1
    )
    scratch = [*cells, build.new_array("joined", layout)]
    with_features = [columns for columns in schema.node_tables if columns.find("features")]
    reader_bytes = sum(each.table.reader_bytes(each.find("features")) for each in with_features)
    reader_bytes = max(reader_bytes, text_work_bytes(schema, chunk_bytes))

    work = units("text", range(blocks + len(source.tables) + 3), lambda _: Receipt())
    seconds = (2 * shape.edges + shape.nodes * (shape.features + 2)) * CORE_SECONDS_PER_CELL
    yield Phase("text", work, Memory(), writes=[*ids, *scratch], core_seconds=seconds)
    for phase in (plan := Plan(storing)):
        shared_bytes = phase.memory.shared_bytes + index_bytes(shape.nodes)
        yield replace(
            phase, memory=Memory(shared_bytes, phase.memory.most_work_bytes + reader_bytes)
        )
    yield Phase("checking", [], Memory(), frees=scratch)
    return plan.value
