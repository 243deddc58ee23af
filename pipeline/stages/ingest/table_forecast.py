"""What ingesting a user's own tables will take, from their estimated counts and first rows."""

from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate, pairwise

from hopmill.columns import KnownNodes
from hopmill.known_nodes import READER_BYTES
from pipeline.engine.arrays import ArrayLayout, ceil_div
from pipeline.engine.budget import Memory
from pipeline.engine.builds import Receipt
from pipeline.engine.phases import Phase, Phases, Plan, units
from pipeline.sources.base import GraphShape, RawGraph, RawRelation, Table, WordTable
from pipeline.stages.ingest.carrying import JOINED_COLUMNS
from pipeline.stages.ingest.columns import numbers
from pipeline.stages.ingest.forecasting import GUESSED_CLASSES, Unread
from pipeline.stages.ingest.nodes import index_bytes
from pipeline.stages.ingest.numbering import MARK_BYTES
from pipeline.stages.ingest.stored_text import IDS, USUAL_BYTES, StoredText
from pipeline.stages.ingest.table_edges import taken_values
from pipeline.stages.ingest.tables import TableIngest, feature_names
from pipeline.stages.ingest.timed_rows import (
    CORE_SECONDS_PER_ROW,
    graph_of_rows,
    row_arrays,
    rows_memory,
)
from pipeline.stages.ingested import Ingested
from pipeline.stages.stored_rows import TimedRows

JOINED_BYTES_PER_ROW = 52  # Its id, its node and its number, beside its values.
CORE_SECONDS_PER_CELL, CORE_SECONDS_PER_WORD_BYTE = 1.2e-7, 2e-8


def forecast_tables(
    tables: TableIngest, shape: GraphShape, storing: Callable[[RawGraph], Phases[Ingested]]
) -> Phases[Ingested]:
    """The phases of storing with the readers' memory, after one that stands for the reading."""
    schema, build, graph = tables.schema, tables.build, _expected_graph(tables, shape)
    predicted, nodes = shape.predicted_nodes, shape.nodes
    blocks = ceil_div(nodes if schema.types[0].listing else shape.edges, tables.text.block_rows)
    ids, cells = (
        StoredText.new(build, name, blocks, ceil_div(rows, blocks)).arrays
        for name, rows in ((IDS, predicted), ("labels-and-split", nodes))
    )
    joined_bytes = sum(
        len(of_type) * (JOINED_BYTES_PER_ROW + 8 * numbers(columns, "features", "dates").columns)
        for node_type, of_type in zip(schema.types, graph.type_ranges, strict=True)
        for columns in node_type.tables[1:]
        if columns.id is not None
    )
    held_bytes = nodes * bool(tables.word_columns) + index_bytes(nodes)
    if known := _carried(tables):
        joined_bytes += known.rows * (len(JOINED_COLUMNS) * 24 + 8 * known.label_columns)
        held_bytes += nodes * MARK_BYTES
    scratch = [*cells, build.new_scratch("joined", ArrayLayout.whole("uint8", joined_bytes + 1))]
    reader_bytes = _reader_bytes(tables) + READER_BYTES * bool(known)

    cells_read = sum(each.rows * each.table.columns for each in graph.relations)
    seconds = (cells_read + nodes * (shape.features + 2)) * CORE_SECONDS_PER_CELL
    fitting_bytes = 0
    for words in tables.word_columns:
        rows = len(graph.type_ranges[words.node_type])
        seconds += rows * words.row_bytes * CORE_SECONDS_PER_WORD_BYTE
        fitting_bytes = max(fitting_bytes, words.fitting_bytes(rows))
    work = units("text", range(blocks + len(schema.tables) + 4), lambda _: Receipt())
    memory = Memory(held_bytes, fitting_bytes) if fitting_bytes else Memory()
    yield Phase("text", work, memory, writes=[*ids, *scratch], core_seconds=seconds)
    for phase in (plan := Plan(storing(graph))):
        most_bytes = phase.memory.most_work_bytes + reader_bytes * bool(phase.work)
        yield replace(phase, memory=Memory(phase.memory.shared_bytes + held_bytes, most_bytes))
    stored = plan.value
    if tables.timing.has_timed_rows:
        reading = Memory(held_bytes, reader_bytes)
        stored = yield from _with_timed_rows(tables, graph, stored, reading)
    yield Phase("checking", [], Memory(), frees=scratch)
    return stored


def _with_timed_rows(
    tables: TableIngest, graph: RawGraph, stored: Ingested, reading: Memory
) -> Phases[Ingested]:
    labels, shape, clock = tables.timed_labels, graph.shape, tables.schema.clock
    assert clock is not None
    count = max(labels.table.estimated_rows if labels else shape.predicted_nodes, 1)
    rows = graph_of_rows(count, graph.labels, [], graph.is_regression)
    yield Phase(
        "rows",
        units("rows", range(ceil_div(count, tables.text.block_rows) + 2), lambda _: Receipt()),
        rows_memory(shape, count, reading),
        writes=row_arrays(tables.build, rows, shape.nodes, tables.text.block_rows),
        core_seconds=count * CORE_SECONDS_PER_ROW,
    )
    timed = TimedRows(count, clock, 0.0, USUAL_BYTES * shape.predicted_nodes, periods={})
    return stored.model_copy(update={"timed_rows": timed})


def _carried(tables: TableIngest) -> KnownNodes | None:
    """The run's nodes, unless the export's first rows show that it has labels of its own."""
    like, labels = tables.context.like, tables.schema.types[0].giving("label")
    has_labels = labels and any(any(labels.sample.texts(at)) for at in labels.find("label"))
    return like.known_nodes if like and not has_labels else None


def _reader_bytes(tables: TableIngest) -> int:
    """The most that one piece of work takes for the files that it has open."""
    edges = (each.columns for each in tables.schema.relations)
    return max(
        tables.text.work_bytes,
        sum(c.table.reader_bytes(table.indices) for _, c, table in tables.number_tables),
        *(
            c.table.reader_bytes([*c.ends, *c.find("features"), *c.find("weight"), *c.find("time")])
            for c in edges
        ),
        *(each.reader_bytes for each in tables.word_columns),
    )


def _expected_graph(tables: TableIngest, shape: GraphShape) -> RawGraph:
    schema, like, given = tables.schema, tables.context.like, tables.number_tables
    estimated = list(map(schema.estimate_nodes, range(1, len(schema.types))))
    counts = [shape.predicted_nodes, *_shares(shape.other_nodes, estimated)]
    rows = _shares(shape.edges, [each.columns.table.estimated_rows for each in schema.relations])
    relations = []
    for edges, its_rows in zip(schema.relations, rows, strict=True):
        has_statistics, values = taken_values(edges, tables.wants_statistic, tables.counts_pairs)
        names, is_weighted = tuple(each.name for each in values), bool(edges.columns.find("weight"))
        is_timed, weight = tables.timing.stores(edges), 2 if is_weighted else None
        table = Unread(2 + max(len(values), is_weighted) + is_timed)
        relations.append(
            RawRelation(
                edges.name,
                its_rows,
                edges.between,
                has_statistics and not is_timed,
                names,
                is_timed=is_timed,
                table=table,
                weight=weight,
            )
        )

    words = []
    for each in tables.word_columns:
        fitted = each.of_run(like) if like else each.fit(each.first_cells, tables.settings)
        words.append(WordTable(Unread(each.table(fitted).columns), fitted, each.node_type))
    features: list[Table] = [Unread(table.columns) for _, _, table in given]
    if len(given) == 1 and (array := tables.whole_array(given[0][2])):
        features = [array]
    names_of_features = feature_names(given)
    classes = [] if tables.is_regression else [*range(max(shape.label_columns, GUESSED_CLASSES))]
    is_regression = tables.is_regression
    if known := _carried(tables):
        shape = replace(shape, label_columns=known.label_columns)
        classes, is_regression = [*range(len(known.classes))], known.task == "regression"
    return RawGraph(
        replace(shape, features=len(names_of_features)),
        relations,
        features,
        labels=Unread(shape.label_columns),
        split=None,
        counts_from="an estimate",
        feature_names=names_of_features,
        classes=classes,
        is_regression=is_regression,
        node_types={t.name: n for t, n in zip(schema.types, counts, strict=True) if t.name},
        feature_types=[node_type for node_type, _, _ in given],
        words=words,
    )


def _shares(total: int, estimates: list[int]) -> list[int]:
    """In proportion. An earlier ingest of the same files may have counted the total."""
    ends = [total * end // max(sum(estimates), 1) for end in accumulate(estimates, initial=0)]
    return [stop - start for start, stop in pairwise([*ends[:-1], total])]
