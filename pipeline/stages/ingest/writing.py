"""Stores a graph of numbered nodes, wherever it comes from."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, replace

import numpy as np

from hopmill.bundle import NO_LABEL, Split
from hopmill.errors import InputError
from pipeline.engine.arrays import ArrayLayout, StoredArray
from pipeline.engine.budget import Memory
from pipeline.engine.builds import Build, Outcome, Receipt
from pipeline.engine.direct import aligned_empty
from pipeline.engine.records import fingerprint
from pipeline.engine.stage import Estimate, Phase, Phases, Task
from pipeline.kernels.csr import MAX_NODES
from pipeline.sources.base import GraphShape, RawGraph, Table
from pipeline.stages.geometry import Geometry
from pipeline.stages.ingest import values as raw_values
from pipeline.stages.ingest.blocks import PIECE_VALUES, block_tasks, in_pieces, read_block
from pipeline.stages.ingest.features import LEAST_PIECE_ROWS, FeatureWriter
from pipeline.stages.ingest.fitting import Fitting
from pipeline.stages.ingest.hashed import IdHashes, number_hashes
from pipeline.stages.ingest.settings import IngestSettings
from pipeline.stages.ingest.split import split_bytes, write_split

RESULTS = ("features", "labels", "split", "ids-lengths", "ids-text")
MAX_COLUMNS = 100_000
CORE_SECONDS_PER_BYTE = 4e-9
ENCODING_BYTES_PER_VALUE = 32  # Of the piece that is being encoded: its copies and masks.
DROP_ADVICE = "Fix the row or, to leave such rows out, add --set ingest.unknown_endpoints=drop."


def ingested_shape(ingest: Build) -> GraphShape:
    return GraphShape(**ingest.outcome.facts["shape"])


def check_limits(shape: GraphShape) -> None:
    limits = {"nodes": MAX_NODES, "features": MAX_COLUMNS, "label_columns": MAX_COLUMNS}
    for name, limit in limits.items():
        if not 1 <= (count := getattr(shape, name)) <= limit:
            raise InputError(
                f"The graph has {count:,} {name.replace('_', ' ')}; it may have 1 to {limit:,}."
            )


def layouts(geometry: Geometry) -> dict[str, ArrayLayout]:
    return {
        "edges": geometry.edges,
        "features": geometry.features,
        "labels": geometry.labels,
        "split": geometry.split,
    }


def estimate_writing(
    geometry: Geometry, settings: IngestSettings, graph: RawGraph | None, in_place: bool = False
) -> Estimate:
    check_limits(geometry.shape)
    sizes = {name: layout.size_bytes for name, layout in layouts(geometry).items()}
    disk_bytes = sum(sizes.values()) - in_place * sizes["features"]
    return Estimate(
        units=sum(layout.blocks for layout in layouts(geometry).values()),
        files=sum(layout.blocks * (layout.lanes + 1) + 1 for layout in layouts(geometry).values()),
        result_bytes=disk_bytes - sizes["edges"],
        scratch_bytes=sizes["edges"],
        memory=[writing_memory(geometry, settings, graph)],
        peak_disk_bytes=disk_bytes,
        final_disk_bytes=disk_bytes,
        core_seconds=sum(sizes.values()) * CORE_SECONDS_PER_BYTE,
    )


def writing_memory(geometry: Geometry, settings: IngestSettings, graph: RawGraph | None) -> Memory:
    """A block as it is read, and its converted copy."""

    def block_bytes(layout: ArrayLayout, tables: Sequence[Table], bytes_per_value: int) -> int:
        values = layout.block_rows * (layout.columns or 1)
        read_bytes = sum(table.read_bytes(layout.block_rows + 1) for table in tables)
        return (read_bytes if tables else values * 8) + values * bytes_per_value

    nodes, features = geometry.shape.nodes, geometry.features
    is_changed = settings.encode or settings.missing_features != "error"
    is_joined = settings.edge_counts or graph is None or len(graph.features) > 1
    copied_bytes = 4 // features.lanes + 1 + 4 * (is_joined or is_changed)
    if is_changed:  # While it is fitted, the whole block may be in the sample.
        copied_bytes = max(copied_bytes, 8)
    feature_bytes = block_bytes(features, graph.features if graph else [], copied_bytes)
    if is_changed:
        piece_values = max(PIECE_VALUES, LEAST_PIECE_ROWS * geometry.shape.features)
        feature_bytes += nodes + ENCODING_BYTES_PER_VALUE * piece_values
        feature_bytes += 4 * features.block_rows  # The masks of the rows that are fitted.
    return Memory(
        shared_bytes=(graph.held_bytes if graph else 0) + 16 * nodes * settings.edge_counts,
        task_bytes=max(
            block_bytes(geometry.edges, [graph.edges] if graph else [], geometry.index_bytes),
            block_bytes(geometry.labels, [graph.labels] if graph and graph.labels else [], 14),
            split_bytes(graph, nodes),
        ),
        large_tasks=geometry.features.blocks,
        large_task_bytes=feature_bytes,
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
        check_limits(geometry.shape)
        if graph.features and not graph.shape.features:
            raise InputError(f"{graph.features[0].name} has 0 features.")
        self._build, self._graph, self._geometry = build, graph, geometry
        self._fitting, self._settings, self._id_hashes = fitting, fitting.settings, id_hashes
        build.declare(layouts(geometry))

    def phases(
        self,
        reads: Sequence[StoredArray] = (),
        in_place: StoredArray | None = None,
    ) -> Phases:
        """`reads` are the arrays behind the graph's edges, if it has any."""
        build, graph, settings = self._build, self._graph, self._settings
        features = FeatureWriter(build, graph, self._id_hashes, self._fitting)
        as_read = replace(graph, features=[each.table for each in features.tables])
        memory = writing_memory(self._geometry, settings, as_read)
        record_bytes = self._fitting.record_bytes(len(features.names))
        memory = replace(memory, shared_bytes=memory.shared_bytes + record_bytes)
        split, label_stream = build.array("split"), graph.labels.stream if graph.labels else None
        # The quick tables go first, so that a mistake in them does not wait for the slow ones.
        quick = [
            Task.single("split", write_split, graph, self._id_hashes, settings, split),
            *block_tasks("labels", label_stream, self._geometry.labels, self._write_labels),
        ]
        edges = block_tasks("edges", graph.edges.stream, self._geometry.edges, self._write_edges)
        checks = [Task.single(f"check-{name}", _check, run) for name, run in graph.checks.items()]
        feature_units = features.fitter.units + self._geometry.features.blocks
        build.expect_units(build.planned_units + len(quick + edges + checks) + feature_units)

        yield Phase("labels and split", quick, memory)
        for phase in features.fit(memory):
            # The columns may be a single stream, and the edges then keep the other cores busy.
            yield replace(phase, tasks=[*phase.tasks, *edges], reads=[*phase.reads, *reads])
            edges = []
        blocks = features.tasks(in_place or build.array("features"))
        # Writing only the edges again must not bring back the freed values of the columns.
        is_written = all(task.units[0] in build.receipts for task in blocks)
        kept, rest = [] if is_written else features.fitter.kept, blocks + checks
        if settings.edge_counts:
            yield Phase("edges", edges, memory, reads)
            yield Phase(
                "features", rest, memory, [build.array("edges"), *kept], [features.count_edges]
            )
        else:
            yield Phase("features and edges", edges + rest, memory, [*reads, *kept])
        features.fitter.free()
        return self._outcome(features, in_place is not None)

    def _outcome(self, features: FeatureWriter, in_place: bool) -> Outcome:
        build, shape = self._build, self._geometry.shape
        split = build.receipts["split"].result
        sizes = {name: split[name] for name in ("train", "valid", "test")}
        label_values = self._label_values()
        classes = label_values if self._graph.classes is None else self._graph.classes
        meanings = {"features": features.names, "labels": classes}
        return Outcome(
            outputs={
                name: fingerprint(
                    [
                        shape.nodes,
                        layout.model_dump(),
                        build.array(name).checksums(),
                        meanings.get(name),
                    ]
                )
                for name, layout in layouts(self._geometry).items()
            },
            facts={
                "shape": asdict(shape) | {"targets": sum(sizes.values())},
                **features.facts(),
                "in_place": in_place,
                "classes": classes,
                "label_values": label_values,
                "unlabelled_nodes": build.total("unlabelled"),
                "dropped_edges": build.total("dropped"),
                "made_split": split["made"],
                **sizes,
                **self._count_labelled(),
            },
        )

    def _count_labelled(self) -> dict[str, int]:
        labels, codes = self._build.array("labels"), self._build.array("split").read(0)
        counts = np.zeros(len(Split), np.int64)
        for block, values in enumerate(labels.read_blocks()):
            has_label = values.reshape(len(values), -1)[:, 0] != NO_LABEL
            own = codes[slice(*labels.layout.bounds(block))]
            counts += np.bincount(own[has_label], minlength=len(Split))
        return {f"{split.name.lower()}_labelled": int(counts[split]) for split in list(Split)[1:]}

    def _label_values(self) -> list[int]:
        """0 to the largest label. But any two labels, such as 1 and 2, are just two classes."""
        if self._graph.classes is not None:
            return list(range(len(self._graph.classes)))
        if (columns := self._geometry.shape.label_columns) > 1:
            return list(range(columns))
        results = (receipt.result for receipt in self._build.receipts.values())
        seen = {label for result in results for label in result.get("largest_labels", ())}
        return sorted(seen) if len(seen) == 2 else list(range(max(seen, default=-1) + 1))

    def _write_edges(self, unit: str, block: int) -> Receipt:
        array, table, nodes = self._build.array("edges"), self._graph.edges, self._graph.shape.nodes
        values = read_block(self._graph, table, array.layout, block)
        drop, (start, _) = self._settings.unknown_endpoints == "drop", array.layout.bounds(block)
        edges, kept = aligned_empty(values.size, array.layout.dtype).reshape(-1, 2), 0
        for first, piece in in_pieces(values, start):
            known = raw_values.known_nodes(table, first, piece, nodes, drop, f" {DROP_ADVICE}")
            # The source may keep the two ends apart, and this copy is then the faster.
            for end in (0, 1):
                edges[kept : kept + len(known), end] = known[:, end]
            kept += len(known)
        result = {"dropped": len(values) - kept}
        return Receipt(unit=unit, chunks=array.write(block, edges[:kept]), result=result)

    def _write_labels(self, unit: str, block: int) -> Receipt:
        array, table = self._build.array("labels"), self._graph.labels
        start, stop = array.layout.bounds(block)
        if table is None:
            labels = np.full(stop - start, NO_LABEL)
        else:
            convert = raw_values.class_labels if table.columns == 1 else raw_values.multiple_labels
            pieces = in_pieces(read_block(self._graph, table, array.layout, block), start)
            labels = np.concatenate([convert(table, *piece) for piece in pieces])
        result = {
            "unlabelled": int(np.count_nonzero(labels == NO_LABEL)) // (array.layout.columns or 1),
            # The largest three tell both how many classes there are, and whether only two.
            "largest_labels": np.unique(labels[labels != NO_LABEL])[-3:].tolist(),
        }
        return Receipt(unit=unit, chunks=array.write(block, labels), result=result)


def _check(unit: str, check: Callable[[], None]) -> Receipt:
    check()
    return Receipt(unit=unit)
