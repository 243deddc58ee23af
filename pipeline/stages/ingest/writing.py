"""Stores a graph of numbered nodes, wherever it comes from."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import numpy as np

from hopmill.columns import Column
from pipeline.engine.arrays import ArrayLayout, StoredArray
from pipeline.engine.budget import Memory
from pipeline.engine.builds import Receipt
from pipeline.engine.phases import Phase, Phases, Plan, Work, unit
from pipeline.engine.records import fingerprint
from pipeline.sources.base import INFLATE_SECONDS_PER_BYTE, Table
from pipeline.stages.in_place import InPlaceFeatures
from pipeline.stages.ingest.blocks import PIECE_VALUES
from pipeline.stages.ingest.edges import edge_work, edge_work_bytes
from pipeline.stages.ingest.encoding import ENCODING_BYTES_PER_VALUE
from pipeline.stages.ingest.features import LEAST_PIECE_ROWS, FeatureWriter
from pipeline.stages.ingest.fitting import ColumnFitter, record_bytes
from pipeline.stages.ingest.labels import count_labelled, label_values, label_work
from pipeline.stages.ingest.parts import Draft, Part
from pipeline.stages.ingest.split import split_bytes, write_folds, write_split
from pipeline.stages.ingest.statistics import Statistics
from pipeline.stages.ingest.storing import ARRAYS, Storing
from pipeline.stages.ingested import Ingested
from pipeline.stages.stored_rows import ROW_ARRAYS

CORE_SECONDS_PER_VALUE = 3e-9

# Gives the features' array in place of the store's own, if they are to stay in the raw files.
Placing = Callable[[FeatureWriter], InPlaceFeatures | None]


def content_fingerprints(stored: Ingested) -> dict[str, str]:
    """Of each array. So the same graph in other files leaves the later stages valid."""
    weights, values = stored.stored_edges.weights, stored.stored_edges.values
    meanings: dict[str, Any] = {"features": stored.feature_names, "labels": stored.classes}
    if weights is not None:
        meanings["edges"] = weights.checksums()
    if values is not None:  # The training graph's features are made from them.
        meanings["features"] = [stored.feature_names, values.checksums()]
    if stored.carried_folds:
        meanings["labels"] = [stored.classes, stored.carried_folds, stored.folds.checksums()]
    if stored.timed_rows:
        edges = [array.checksums() for array in stored.stored_edges.arrays]
        meanings["edges"] = [edges, [*map(asdict, stored.relations)]]
        rows = [stored.build.array(name).checksums() for name in ROW_ARRAYS]
        meanings["labels"] = [stored.classes, rows, asdict(stored.timed_rows)]
    if len(stored.node_types) > 1:
        meanings["split"] = list(stored.node_types.values())
    nodes = stored.shape.nodes
    return {
        a.name: fingerprint([nodes, a.layout.model_dump(), a.checksums(), meanings.get(a.name)])
        for a in map(stored.build.array, ARRAYS)
    }


def _memory(storing: Storing) -> Memory:
    """A block as it is read, and its converted copy."""

    def block_bytes(layout: ArrayLayout, tables: Sequence[Table], bytes_per_value: int) -> int:
        values = layout.block_rows * (layout.columns or 1)
        read_bytes = sum(table.read_bytes(layout.block_rows + 1) for table in tables)
        return (read_bytes if tables else values * 8) + values * bytes_per_value

    graph, geometry, settings = storing.graph, storing.geometry, storing.settings
    nodes, features, parts = geometry.shape.nodes, geometry.features, storing.numbers
    tables = [part.table for part in (*parts, *storing.random)]
    is_changed = settings.encode or settings.missing_features != "error"
    is_joined = len(tables) != 1 or tables[0].columns < geometry.shape.features
    copied_bytes = 4 // features.lanes + 1 + (4 if is_joined or is_changed else 0)
    if is_changed:  # While it is fitted, the whole block may be in the sample.
        copied_bytes = max(copied_bytes, 8)
    feature_bytes = block_bytes(features, tables, copied_bytes)
    if is_changed:
        piece_values = max(PIECE_VALUES, LEAST_PIECE_ROWS * geometry.shape.features)
        feature_bytes += nodes + ENCODING_BYTES_PER_VALUE * piece_values
        feature_bytes += 4 * features.block_rows  # The masks of the rows that are fitted.
    count_bytes = 16 * nodes if settings.adds_plain_counts else 0
    return Memory(
        shared_bytes=graph.held_bytes + count_bytes + record_bytes(storing),
        work_bytes=max(
            edge_work_bytes(storing),
            block_bytes(geometry.labels, [graph.labels] if graph.labels else [], 14),
            split_bytes(graph, nodes),
            *(block_bytes(features, [each.table], 1) for each in graph.words),
        ),
        large_work_count=geometry.features.blocks,
        large_work_bytes=feature_bytes,
    )


def store_graph(
    storing: Storing, placing: Placing | None = None, edges_from: Sequence[StoredArray] = ()
) -> Phases[Ingested]:
    """`edges_from` are the stored arrays behind the graph's edges, if it has any."""
    graph, settings, memory = storing.graph, storing.settings, _memory(storing)
    fitter, statistics, words = ColumnFitter(storing), Statistics(storing), _Words(storing)

    # The quick tables go first, so that a mistake in them does not wait for the slow ones.
    work = [unit("split", partial(write_split, graph, settings, storing.split))]
    writes = [*storing.edges.arrays, storing.labels, storing.split, *words.scratch]
    if graph.carried and graph.carried.count:
        writes.append(storing.build.new_array("folds", storing.geometry.split, row="node"))
        work.append(unit("folds", partial(write_folds, graph, writes[-1])))
    tenth = 0 if edges_from else graph.shape.targets // 10  # A training graph has one split.
    sizes = {"train": graph.shape.targets - 2 * tenth, "valid": tenth, "test": tenth}
    yield Phase(
        "labels and split",
        [*work, *label_work(storing)],
        memory,
        writes=writes,
        guess=sizes | {"made": None},
    )

    edges = [replace(each, reads=edges_from) for each in edge_work(storing)]
    waiting = [*words.work, *edges]
    for phase in (fitting := Plan(fitter.phases(memory))):
        # The columns may be a single stream, and the edges then keep the other cores busy.
        yield replace(phase, work=[*phase.work, *waiting])
        waiting = []
    if settings.adds_plain_counts or graph.words or any(r.has_statistics for r in graph.relations):
        yield Phase("edges", waiting, memory)
        waiting = []
    yield from statistics.phases(memory.shared_bytes)

    columns = [*fitting.value, *words.columns]
    columns += [Column(name=mask.names[0]) for mask in storing.masks]
    # Those with a column come first, and the training graph needs the statistics to be the last.
    columns += [Column(name=n) for p in storing.random for n in p.names if statistics.columns]
    ready = [*words.parts, *storing.masks, *storing.random, *statistics.parts]
    features = FeatureWriter(storing, [*columns, *statistics.columns], fitter.parts, ready)
    if in_place := placing and placing(features):
        features.array = in_place
        # This records that the store holds no chunks of it.
        yield Phase("features", [], memory, writes=[in_place], frees=[in_place])

    checks = [unit(f"check-{name}", partial(_check, run)) for name, run in graph.checks.items()]
    checks.append(unit("labelled", partial(count_labelled, storing)))
    edge_values, feature_values = 2 * graph.shape.edges, graph.shape.nodes * len(features.names)
    # A compressed array is read by one core. The edges are inflated half as much again, in int64.
    streams = [(each.table, 24 * each.rows) for each in graph.relations]
    streams += [(part.table, 4 * len(part.nodes) * len(part.names)) for part in storing.numbers]
    stream_bytes = [size for table, size in streams if table.stream(0)]
    yield Phase(
        "features and edges" if waiting else "features",
        [*waiting, *features.work(), *checks],
        memory,
        writes=[features.array],
        frees=[*fitter.scratch, *words.scratch, *statistics.scratch],
        core_seconds=(edge_values + feature_values) * CORE_SECONDS_PER_VALUE
        + sum(stream_bytes) * INFLATE_SECONDS_PER_BYTE,
        unshared_seconds=max(stream_bytes, default=0) * INFLATE_SECONDS_PER_BYTE,
    )
    stored = _result(storing, features)
    yield Phase("features", [], Memory(), notes=stored.counts)
    return stored


class _Words:
    """The features of categories and text. They wait in scratch as bits."""

    def __init__(self, storing: Storing) -> None:
        self.columns, self.parts, self.work = list[Column](), list[Part](), list[Work]()
        for number, words in enumerate(storing.graph.words):
            table, nodes = words.table, storing.graph.type_ranges[words.node_type]
            draft = storing.draft(f"words-{number}", nodes, table.columns, "uint32")
            self.parts.append(Part(draft, words.names, nodes, is_packed=True))
            for block in draft.blocks:
                write = unit(f"{draft.name}-{block}", partial(_write_bits, table, draft, block))
                stream = table.stream(draft.rows(block)[0])
                self.work.append(replace(write, stream=stream and f"{draft.name} {stream}"))
            for vocabulary in words.vocabularies:
                *names, last = vocabulary.names
                self.columns += [storing.new_column(name, nodes) for name in names]
                self.columns.append(storing.new_column(last, nodes, vocabulary=vocabulary))
        self.scratch = [array for part in self.parts for array in part.scratch]


def _write_bits(table: Table, draft: Draft, block: int) -> Receipt:
    bits = np.nan_to_num(table.read(*draft.rows(block)))  # A node may have no row.
    return Receipt(chunks=draft.write(block, bits.astype(np.uint32)))


def _result(storing: Storing, features: FeatureWriter) -> Ingested:
    build, graph, values = storing.build, storing.graph, label_values(storing)
    sizes = {name: build.found("split")[name] for name in ("train", "valid", "test")}
    in_place: dict[str, Any] = (
        {"access": features.array.access} if isinstance(features.array, InPlaceFeatures) else {}
    )
    return Ingested(
        build=build,
        shape=replace(features.geometry.shape, targets=sum(sizes.values())),
        node_types=dict(graph.node_types),
        relations=list(storing.edges.relations),
        is_weighted=graph.is_weighted,
        dropped_edges=build.total("dropped"),
        empty_keys=build.total("empty_keys"),
        later_edges=build.total("later_edges"),
        in_place=bool(in_place),
        is_regression=graph.is_regression,
        classes=values if graph.classes is None else graph.classes,
        label_values=values,
        unlabelled_nodes=build.total("unlabelled"),
        made_split=build.found("split")["made"],
        carried_folds=graph.carried.count if graph.carried else 0,
        **sizes,
        **in_place,
        **build.found("labelled"),
        **features.result_fields(),
    )


def _check(check: Callable[[], None]) -> Receipt:
    check()
    return Receipt()
