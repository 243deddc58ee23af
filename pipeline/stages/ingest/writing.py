"""Stores a graph of numbered nodes, wherever it comes from."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from hopmill.bundle import NO_LABEL, Split
from hopmill.errors import InputError
from pipeline.engine.arrays import ArrayLayout, StoredArray
from pipeline.engine.budget import Memory
from pipeline.engine.builds import Build, Receipt
from pipeline.engine.direct import aligned_empty
from pipeline.engine.phases import Phase, Phases, unit
from pipeline.engine.records import fingerprint
from pipeline.kernels.csr import MAX_NODES
from pipeline.sources.base import GraphShape, RawGraph, Table
from pipeline.stages.geometry import Geometry
from pipeline.stages.ingest.blocks import (
    PIECE_VALUES,
    block_units,
    class_labels,
    in_pieces,
    known_nodes,
    multiple_labels,
    read_block,
)
from pipeline.stages.ingest.features import LEAST_PIECE_ROWS, FeatureWriter
from pipeline.stages.ingest.fitting import Fitting
from pipeline.stages.ingest.hashed import IdHashes, number_hashes
from pipeline.stages.ingest.settings import IngestSettings
from pipeline.stages.ingest.split import split_bytes, write_split
from pipeline.stages.ingested import Ingested, InPlaceFeatures

ARRAYS = ("edges", "features", "labels", "split")
KEPT_ARRAYS = ("features", "labels", "split", "ids-lengths", "ids-text")
MAX_COLUMNS = 100_000
CORE_SECONDS_PER_VALUE = 8e-9
ENCODING_BYTES_PER_VALUE = 32  # Of the piece that is being encoded: its copies and masks.
DROP_ADVICE = "Fix the row or, to leave such rows out, add --set ingest.unknown_endpoints=drop."


def content_fingerprints(stored: Ingested) -> dict[str, str]:
    """Of each array. So the same graph in other files leaves the later stages valid."""
    meanings, nodes = (
        {"features": stored.feature_names, "labels": stored.classes},
        stored.shape.nodes,
    )
    return {
        a.name: fingerprint([nodes, a.layout.model_dump(), a.checksums(), meanings.get(a.name)])
        for a in map(stored.build.array, ARRAYS)
    }


def _check_limits(shape: GraphShape) -> None:
    limits = {"nodes": MAX_NODES, "features": MAX_COLUMNS, "label_columns": MAX_COLUMNS}
    for name, limit in limits.items():
        if not 1 <= (count := getattr(shape, name)) <= limit:
            raise InputError(
                f"The graph has {count:,} {name.replace('_', ' ')}; it may have 1 to {limit:,}."
            )


def _memory(geometry: Geometry, settings: IngestSettings, graph: RawGraph) -> Memory:
    """A block as it is read, and its converted copy."""

    def block_bytes(layout: ArrayLayout, tables: Sequence[Table], bytes_per_value: int) -> int:
        values = layout.block_rows * (layout.columns or 1)
        read_bytes = sum(table.read_bytes(layout.block_rows + 1) for table in tables)
        return (read_bytes if tables else values * 8) + values * bytes_per_value

    nodes, features = geometry.shape.nodes, geometry.features
    is_changed = settings.encode or settings.missing_features != "error"
    is_joined = settings.edge_counts or len(graph.features) > 1
    copied_bytes = 4 // features.lanes + 1 + 4 * (is_joined or is_changed)
    if is_changed:  # While it is fitted, the whole block may be in the sample.
        copied_bytes = max(copied_bytes, 8)
    feature_bytes = block_bytes(features, graph.features, copied_bytes)
    if is_changed:
        piece_values = max(PIECE_VALUES, LEAST_PIECE_ROWS * geometry.shape.features)
        feature_bytes += nodes + ENCODING_BYTES_PER_VALUE * piece_values
        feature_bytes += 4 * features.block_rows  # The masks of the rows that are fitted.
    return Memory(
        shared_bytes=graph.held_bytes + 16 * nodes * settings.edge_counts,
        work_bytes=max(
            block_bytes(geometry.edges, [graph.edges], geometry.index_bytes),
            block_bytes(geometry.labels, [graph.labels] if graph.labels else [], 14),
            split_bytes(graph, nodes),
        ),
        large_work_count=geometry.features.blocks,
        large_work_bytes=feature_bytes,
    )


class GraphWriter:
    def __init__(
        self,
        build: Build,
        graph: RawGraph,
        geometry: Geometry,
        fitting: Fitting,
        id_hashes: IdHashes = number_hashes,
    ) -> None:
        _check_limits(geometry.shape)
        if graph.features and not graph.shape.features:
            raise InputError(f"{graph.features[0].name} has 0 features.")
        self._build, self._graph, self._geometry = build, graph, geometry
        self._fitting, self._settings, self._id_hashes = fitting, fitting.settings, id_hashes
        self.arrays = {
            name: build.new_array(
                name, getattr(geometry, name), row="edge" if name == "edges" else "node"
            )
            for name in ARRAYS
        }

    def phases(self, edges_from: Sequence[StoredArray] = ()) -> Phases[Ingested]:
        """`edges_from` are the stored arrays behind the graph's edges, if it has any."""
        graph, geometry, settings, arrays = self._graph, self._geometry, self._settings, self.arrays
        features = FeatureWriter(self._build, arrays, graph, self._id_hashes, self._fitting)
        as_read = replace(graph, features=[each.table for each in features.tables])
        memory = _memory(geometry, settings, as_read)
        record_bytes = self._fitting.record_bytes(len(features.names))
        memory = replace(memory, shared_bytes=memory.shared_bytes + record_bytes)

        # The quick tables go first, so that a mistake in them does not wait for the slow ones.
        label_stream = graph.labels.stream if graph.labels else None
        work = [
            unit("split", partial(write_split, graph, self._id_hashes, settings, arrays["split"]))
        ]
        work += block_units("labels", label_stream, geometry.labels, self._write_labels)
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

        edges = block_units("edges", graph.edges.stream, geometry.edges, self._write_edges)
        edges = [replace(each, reads=edges_from) for each in edges]
        for phase in features.fit(memory):
            # The columns may be a single stream, and the edges then keep the other cores busy.
            yield replace(phase, work=[*phase.work, *edges])
            edges = []
        if settings.edge_counts:
            yield Phase("edges", edges, memory)
            edges = []
        checks = [unit(f"check-{name}", partial(_check, run)) for name, run in graph.checks.items()]
        values = 2 * graph.shape.edges + graph.shape.nodes * len(features.names)
        yield Phase(
            "features and edges" if edges else "features",
            [*edges, *features.work(), *checks, unit("labelled", self._count_labelled)],
            memory,
            frees=features.fitter.scratch,
            core_seconds=values * CORE_SECONDS_PER_VALUE,
        )
        return self._result(features)

    def _result(self, features: FeatureWriter) -> Ingested:
        build, label_values = self._build, self._label_values()
        sizes = {name: build.found("split")[name] for name in ("train", "valid", "test")}
        return Ingested(
            build=build,
            shape=replace(self._geometry.shape, targets=sum(sizes.values())),
            dropped_edges=build.total("dropped"),
            in_place=isinstance(self.arrays["features"], InPlaceFeatures),
            classes=label_values if self._graph.classes is None else self._graph.classes,
            label_values=label_values,
            unlabelled_nodes=build.total("unlabelled"),
            made_split=build.found("split")["made"],
            **sizes,
            **build.found("labelled"),
            **features.result_fields(),
        )

    def _count_labelled(self) -> Receipt:
        labels, codes = self.arrays["labels"], self.arrays["split"].read(0)
        counts = np.zeros(len(Split), np.int64)
        for block, values in enumerate(labels.read_blocks()):
            has_label = values.reshape(len(values), -1)[:, 0] != NO_LABEL
            in_block = codes[slice(*labels.layout.bounds(block))]
            counts += np.bincount(in_block[has_label], minlength=len(Split))
        return Receipt(found={f"{s.name.lower()}_labelled": int(counts[s]) for s in [*Split][1:]})

    def _label_values(self) -> list[int]:
        """0 to the largest label. But any two labels, such as 1 and 2, are just two classes."""
        if self._graph.classes is not None:
            return list(range(len(self._graph.classes)))
        if (columns := self._geometry.shape.label_columns) > 1:
            return list(range(columns))
        seen = {label for labels in self._build.all_found("largest_labels") for label in labels}
        return sorted(seen) if len(seen) == 2 else list(range(max(seen, default=-1) + 1))

    def _write_edges(self, block: int) -> Receipt:
        array, table, nodes = self.arrays["edges"], self._graph.edges, self._graph.shape.nodes
        values = read_block(self._graph, table, array.layout, block)
        drop, (start, _) = self._settings.unknown_endpoints == "drop", array.layout.bounds(block)
        edges, kept = aligned_empty(values.size, array.layout.dtype).reshape(-1, 2), 0
        for first, piece in in_pieces(values, start):
            known = known_nodes(table, first, piece, nodes, drop, f" {DROP_ADVICE}")
            # The source may keep the two ends apart, and this copy is then the faster.
            for end in (0, 1):
                edges[kept : kept + len(known), end] = known[:, end]
            kept += len(known)
        found = {"dropped": len(values) - kept}
        return Receipt(chunks=array.write(block, edges[:kept]), found=found)

    def _write_labels(self, block: int) -> Receipt:
        array, table = self.arrays["labels"], self._graph.labels
        start, stop = array.layout.bounds(block)
        if table is None:
            labels = np.full(stop - start, NO_LABEL)
        else:
            convert = class_labels if table.columns == 1 else multiple_labels
            pieces = in_pieces(read_block(self._graph, table, array.layout, block), start)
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
