"""Stores a graph of numbered nodes, wherever it comes from."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from hopmill.bundle import NO_LABEL, Split
from pipeline.engine.arrays import ArrayLayout, StoredArray
from pipeline.engine.budget import Memory
from pipeline.engine.builds import Receipt
from pipeline.engine.direct import aligned_empty
from pipeline.engine.phases import Phase, Phases, Plan, unit
from pipeline.engine.records import fingerprint
from pipeline.sources.base import INFLATE_SECONDS_PER_BYTE, Table
from pipeline.stages.in_place import InPlaceFeatures
from pipeline.stages.ingest.blocks import (
    DROP_ADVICE,
    PIECE_VALUES,
    block_units,
    class_labels,
    in_pieces,
    known_nodes,
    multiple_labels,
    read_block,
)
from pipeline.stages.ingest.encoding import ENCODING_BYTES_PER_VALUE
from pipeline.stages.ingest.features import LEAST_PIECE_ROWS, FeatureWriter
from pipeline.stages.ingest.fitting import ColumnFitter, record_bytes
from pipeline.stages.ingest.split import split_bytes, write_split
from pipeline.stages.ingest.storing import ARRAYS, Storing
from pipeline.stages.ingested import Ingested

CORE_SECONDS_PER_VALUE = 3e-9


def content_fingerprints(stored: Ingested) -> dict[str, str]:
    """Of each array. So the same graph in other files leaves the later stages valid."""
    meanings = {"features": stored.feature_names, "labels": stored.classes}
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
    nodes, features = geometry.shape.nodes, geometry.features
    is_changed = settings.encode or settings.missing_features != "error"
    is_joined = settings.edge_counts or len(storing.tables) > 1
    copied_bytes = 4 // features.lanes + 1 + (4 if is_joined or is_changed else 0)
    if is_changed:  # While it is fitted, the whole block may be in the sample.
        copied_bytes = max(copied_bytes, 8)
    feature_bytes = block_bytes(features, [table for table, _ in storing.tables], copied_bytes)
    if is_changed:
        piece_values = max(PIECE_VALUES, LEAST_PIECE_ROWS * geometry.shape.features)
        feature_bytes += nodes + ENCODING_BYTES_PER_VALUE * piece_values
        feature_bytes += 4 * features.block_rows  # The masks of the rows that are fitted.
    count_bytes = 16 * nodes if settings.edge_counts else 0
    return Memory(
        shared_bytes=graph.held_bytes + count_bytes + record_bytes(storing),
        work_bytes=max(
            block_bytes(geometry.edges, [graph.edges], geometry.index_bytes),
            block_bytes(geometry.labels, [graph.labels] if graph.labels else [], 14),
            split_bytes(graph, nodes),
        ),
        large_work_count=geometry.features.blocks,
        large_work_bytes=feature_bytes,
    )


def store_graph(storing: Storing, edges_from: Sequence[StoredArray] = ()) -> Phases[Ingested]:
    """`edges_from` are the stored arrays behind the graph's edges, if it has any."""
    graph, settings, arrays = storing.graph, storing.settings, storing.arrays
    geometry, memory, fitter = storing.geometry, _memory(storing), ColumnFitter(storing)

    # The quick tables go first, so that a mistake in them does not wait for the slow ones.
    label_stream = graph.labels.stream if graph.labels else None
    work = [unit("split", partial(write_split, graph, settings, arrays["split"]))]
    work += block_units("labels", label_stream, geometry.labels, partial(_write_labels, storing))
    tenth = graph.shape.targets // 10
    sizes = {"train": graph.shape.targets - 2 * tenth, "valid": tenth, "test": tenth}
    yield Phase(
        "labels and split",
        work,
        memory,
        writes=[*arrays.values()],
        # This records that the store holds no chunks of it.
        frees=[arrays["features"]] if isinstance(arrays["features"], InPlaceFeatures) else [],
        guess=sizes | {"made": None},
    )

    edges = block_units("edges", graph.edges.stream, geometry.edges, partial(_write_edges, storing))
    edges = [replace(each, reads=edges_from) for each in edges]
    for phase in (fitting := Plan(fitter.phases(memory))):
        # The columns may be a single stream, and the edges then keep the other cores busy.
        yield replace(phase, work=[*phase.work, *edges])
        edges = []
    if settings.edge_counts:
        yield Phase("edges", edges, memory)
        edges = []
    features = FeatureWriter(storing, fitting.value, fitter.kept)
    checks = [unit(f"check-{name}", partial(_check, run)) for name, run in graph.checks.items()]
    checks.append(unit("labelled", partial(_count_labelled, storing)))
    edge_values = 2 * graph.shape.edges
    feature_values = graph.shape.nodes * len(storing.feature_names)
    # A compressed array is read by one core. The edges are inflated half as much again, in int64.
    streams = [(graph.edges, edge_values * 12), (storing.tables[0][0], feature_values * 4)]
    stream_bytes = [size for table, size in streams if table.stream(0)]
    yield Phase(
        "features and edges" if edges else "features",
        [*edges, *features.work(), *checks],
        memory,
        frees=fitter.scratch,
        core_seconds=(edge_values + feature_values) * CORE_SECONDS_PER_VALUE
        + sum(stream_bytes) * INFLATE_SECONDS_PER_BYTE,
        unshared_seconds=max(stream_bytes, default=0) * INFLATE_SECONDS_PER_BYTE,
    )
    return _result(storing, features)


def _result(storing: Storing, features: FeatureWriter) -> Ingested:
    build, label_values = storing.build, _label_values(storing)
    sizes = {name: build.found("split")[name] for name in ("train", "valid", "test")}
    stored = storing.arrays["features"]
    in_place: dict[str, Any] = (
        {"access": stored.access} if isinstance(stored, InPlaceFeatures) else {}
    )
    return Ingested(
        build=build,
        shape=replace(storing.geometry.shape, targets=sum(sizes.values())),
        dropped_edges=build.total("dropped"),
        in_place=bool(in_place),
        classes=label_values if storing.graph.classes is None else storing.graph.classes,
        label_values=label_values,
        unlabelled_nodes=build.total("unlabelled"),
        made_split=build.found("split")["made"],
        **sizes,
        **in_place,
        **build.found("labelled"),
        **features.result_fields(),
    )


def _count_labelled(storing: Storing) -> Receipt:
    labels, codes = storing.arrays["labels"], storing.arrays["split"].read(0)
    counts = np.zeros(len(Split), np.int64)
    for block, values in enumerate(labels.read_blocks()):
        has_label = values.reshape(len(values), -1)[:, 0] != NO_LABEL
        in_block = codes[slice(*labels.layout.bounds(block))]
        counts += np.bincount(in_block[has_label], minlength=len(Split))
    return Receipt(found={f"{s.name.lower()}_labelled": int(counts[s]) for s in [*Split][1:]})


def _label_values(storing: Storing) -> list[int]:
    """0 to the largest label. But any two labels, such as 1 and 2, are just two classes."""
    if storing.graph.classes is not None:
        return list(range(len(storing.graph.classes)))
    if (columns := storing.geometry.shape.label_columns) > 1:
        return list(range(columns))
    seen = {label for labels in storing.build.all_found("largest_labels") for label in labels}
    return sorted(seen) if len(seen) == 2 else list(range(max(seen, default=-1) + 1))


def _write_edges(storing: Storing, block: int) -> Receipt:
    array, table, nodes = storing.arrays["edges"], storing.graph.edges, storing.graph.shape.nodes
    values = read_block(storing.graph, table, array.layout, block)
    drop, (start, _) = storing.settings.unknown_endpoints == "drop", array.layout.bounds(block)
    edges, kept = aligned_empty(values.size, array.layout.dtype).reshape(-1, 2), 0
    for first, piece in in_pieces(values, start):
        known = known_nodes(table, first, piece, nodes, drop, f" {DROP_ADVICE}")
        # The source may keep the two ends apart, and this copy is then the faster.
        for end in (0, 1):
            edges[kept : kept + len(known), end] = known[:, end]
        kept += len(known)
    found = {"dropped": len(values) - kept}
    return Receipt(chunks=array.write(block, edges[:kept]), found=found)


def _write_labels(storing: Storing, block: int) -> Receipt:
    array, table = storing.arrays["labels"], storing.graph.labels
    start, stop = array.layout.bounds(block)
    if table is None:
        labels = np.full(stop - start, NO_LABEL)
    else:
        convert = class_labels if table.columns == 1 else multiple_labels
        pieces = in_pieces(read_block(storing.graph, table, array.layout, block), start)
        labels = np.concatenate([convert(table, *piece) for piece in pieces])
    found = {
        "unlabelled": int(np.count_nonzero(labels == NO_LABEL)) // (array.layout.columns or 1),
        # The largest three tell both how many classes there are, and whether only two.
        "largest_labels": np.unique(labels[labels != NO_LABEL])[-3:].tolist(),
    }
    return Receipt(chunks=array.write(block, labels), found=found)


def _check(check: Callable[[], None]) -> Receipt:
    check()
    return Receipt()
