"""The stored features: the given columns, filled and encoded, or random ones; and edge counts."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial, reduce
from operator import or_
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hopmill.columns import COUNT_NAMES, Column
from pipeline.engine.arrays import ChunkRecord, StoredArray
from pipeline.engine.budget import Memory
from pipeline.engine.builds import Build, Receipt
from pipeline.engine.direct import aligned_empty
from pipeline.engine.phases import Phases, Work
from pipeline.engine.shared import Shared
from pipeline.kernels.csr import count_ends
from pipeline.sources.base import RawGraph
from pipeline.stages.ingest.blocks import block_units, finite_features, in_pieces, read_block
from pipeline.stages.ingest.encoding import Encoder
from pipeline.stages.ingest.fitting import ColumnFitter, Fitting
from pipeline.stages.ingest.given import GivenColumns, TableColumns, check_distinct
from pipeline.stages.ingest.hashed import IdHashes, RandomFeatures

# A piece of a wide table has few rows, and a curve is applied to one column of a piece at a time.
LEAST_PIECE_ROWS = 32
CHANGES = ("filled", "clipped")


class FeatureWriter:
    def __init__(
        self,
        build: Build,
        arrays: Mapping[str, StoredArray],
        graph: RawGraph,
        id_hashes: IdHashes,
        fitting: Fitting,
    ) -> None:
        self._array, layout, split = arrays["features"], arrays["features"].layout, arrays["split"]
        self._build, self._graph, self._settings = build, graph, fitting.settings
        self._given = GivenColumns(graph, fitting.like)
        self.fitter = ColumnFitter(fitting, build, layout, split, graph, self._given, id_hashes)
        self.tables, names, settings = self._given.tables, self._given.names, fitting.settings
        if not self.tables:
            nodes, columns = graph.shape.nodes, settings.random_features
            random = RandomFeatures(id_hashes, nodes, columns, settings.seed)
            self.tables, names = [TableColumns(random, np.arange(columns))], random.names
        self.names = [*names, *COUNT_NAMES * settings.edge_counts]
        check_distinct(self.names)
        self._columns: list[Column] = []
        self._encoders: list[Encoder] = []
        self._counts = Shared(_count_edges, arrays["edges"], graph.shape.nodes)
        self._reads = [arrays["edges"]] if settings.edge_counts else []

    def fit(self, memory: Memory) -> Phases[None]:
        self._columns = yield from self.fitter.phases(memory)
        if any(each.fill is not None or each.limits for each in self._columns):
            self._encoders = [
                Encoder([self._columns[place] for place in each.places]) for each in self.tables
            ]

    def work(self) -> list[Work]:
        stream = None if self.fitter.kept else self.tables[0].table.stream
        work = block_units(
            "features", stream, self._array.layout, partial(self._write, self._array)
        )
        return [replace(each, reads=[*self._reads, *self.fitter.kept]) for each in work]

    def result_fields(self) -> dict[str, Any]:
        fields = {
            "given_features": self._graph.shape.features,
            "feature_names": self.names,
            "binary_features": not self._build.total("real_valued"),
            "columns": [c.model_dump(mode="json", exclude_defaults=True) for c in self._columns],
            "curves": {column.name: column.curve.kind for column in self._columns if column.curve},
            "left_out_features": self._given.left_out,
        }
        for change in CHANGES:
            mask = reduce(
                or_, (int(each, 16) for each in self._build.all_found(f"{change}_mask")), 0
            )
            names = [name for place, name in enumerate(self.names) if mask >> place & 1]
            fields |= {f"{change}_values": self._build.total(change), f"{change}_features": names}
        return fields

    def _write(self, array: StoredArray, block: int) -> Receipt:
        features, found = self._features(array, block)
        (width,) = array.layout.row_shape
        chunks: dict[str, ChunkRecord] = {}
        chunk = aligned_empty(len(features) * width, np.float32).reshape(-1, width)
        for lane in range(array.layout.lanes):
            columns = features[:, lane * width : (lane + 1) * width]
            chunk[:, : columns.shape[1]], chunk[:, columns.shape[1] :] = columns, 0
            chunks |= array.write(block, chunk, lane)
        return Receipt(chunks=chunks, found=found)

    def _features(self, array: StoredArray, block: int) -> tuple[NDArray[Any], dict[str, Any]]:
        """A block's features, checked, and what its receipt says of them."""
        start, stop = array.layout.bounds(block)
        # One table that needs no change is not copied.
        is_copied = bool(self._encoders) or not np.array_equal(
            self.tables[0].places, np.arange(len(self.names))
        )
        features = np.empty((is_copied * (stop - start), len(self.names)), np.float32)
        changes = np.zeros((len(CHANGES), len(self.names)), np.int64)
        is_binary = not self._settings.edge_counts
        for index, each in enumerate(self.tables):
            if self.fitter.kept:
                values = self.fitter.kept[index].read(block)
            else:
                values = read_block(self._graph, each.table, array.layout, block)
            names = [self.names[p] for p in each.places] if self._graph.feature_names else None
            for first, piece in in_pieces(values, 0, LEAST_PIECE_ROWS if self._encoders else 1):
                if self._encoders:
                    piece, counts = self._encoders[index].encode(piece)
                    changes[:, each.places] += counts
                checked = finite_features(each.table, start + first, piece, names)
                is_binary = is_binary and bool(((checked == 0) | (checked == 1)).all())
                if is_copied:
                    features[first : first + len(piece), each.places] = checked
        if self._settings.edge_counts:
            features[:, -len(COUNT_NAMES) :] = self._counts.get()[start:stop]

        found: dict[str, Any] = {"real_valued": int(not is_binary)}
        for change, counts in zip(CHANGES, changes, strict=True):
            # A bit for each column, as a list of thousands would swell every receipt.
            bits = np.packbits(counts > 0, bitorder="little").tobytes()
            mask = int.from_bytes(bits, "little")
            found |= {change: int(counts.sum()), f"{change}_mask": f"{mask:x}"}
        return (features if is_copied else values), found


def _count_edges(edges: StoredArray, nodes: int) -> NDArray[np.int64]:
    counts = np.zeros((nodes, len(COUNT_NAMES)), np.int64)
    for block in edges.read_blocks():
        count_ends(block, counts)
    return counts
