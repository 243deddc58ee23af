"""The stored features: the given ones with any gaps filled, or random ones; and edge counts."""

from collections.abc import Generator, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hopmill.errors import InputError
from pipeline.engine.arrays import ArrayLayout, ChunkRecord, StoredArray
from pipeline.engine.budget import Memory
from pipeline.engine.builds import Build, Receipt
from pipeline.engine.direct import aligned_empty
from pipeline.engine.stage import Phase, Task
from pipeline.kernels.csr import count_ends
from pipeline.sources.base import RawGraph, Table
from pipeline.stages.ingest import values as raw_values
from pipeline.stages.ingest.blocks import block_tasks, in_pieces, read_block
from pipeline.stages.ingest.hashed import IdHashes, RandomFeatures
from pipeline.stages.ingest.settings import COUNT_NAMES, IngestSettings
from trainer.bundle import Split


class FeatureWriter:
    def __init__(
        self, build: Build, graph: RawGraph, id_hashes: IdHashes, settings: IngestSettings
    ) -> None:
        self._build, self._graph, self._settings = build, graph, settings
        self.tables: Sequence[Table] = graph.features
        names = graph.feature_names or [f"x{column}" for column in range(graph.shape.features)]
        if not self.tables:
            nodes, columns = graph.shape.nodes, settings.random_features
            random = RandomFeatures(id_hashes, nodes, columns, settings.seed)
            self.tables, names = [random], random.names
        self._starts = list(accumulate((table.columns for table in self.tables), initial=0))
        self.names = [*names, *COUNT_NAMES * settings.edge_counts]
        if len(set(self.names)) < len(self.names):
            twice = next(name for name in self.names if self.names.count(name) > 1)
            raise InputError(f"Two features are named {twice!r}. Rename one, or leave it out.")
        self._fill: NDArray[np.float64] | None = None
        self._counts = np.empty((0, 2), np.int64)

    def find_fill(self, memory: Memory) -> Generator[Phase, None, None]:
        """The means are of the training nodes, so that no other node's values reach them."""
        missing, given = self._settings.missing_features, self._starts[-1]
        if missing != "mean":
            self._fill = None if missing == "error" else np.full(given, missing)
            return
        layout = self._build.array("features").layout
        self._build.declare({"sums": ArrayLayout.ragged("float64", layout.blocks, 4, given)})
        tasks = block_tasks("sums", self.tables[0].stream, layout, self._add_up)
        yield Phase("finding the means", tasks, memory)
        train, every = np.split(sum(self._build.array("sums").read_blocks(), np.zeros((4, 1))), 2)
        # A graph that is only to be predicted may have no training node.
        totals, counts = train if self._build.total("train") else every
        if not counts.all():
            raise InputError(
                f"The feature {self.names[int(counts.argmin())]!r} has no value for any training "
                "node, and so no mean. Give ingest.missing_features a number, or leave it out."
            )
        self._fill = totals / counts

    def tasks(self, array: StoredArray) -> list[Task]:
        stream = self.tables[0].stream
        return block_tasks("features", stream, array.layout, partial(self._write, array))

    def count_edges(self) -> None:
        self._counts = np.zeros((self._graph.shape.nodes, 2), np.int64)
        for edges in self._build.array("edges").read_blocks():
            count_ends(edges, self._counts)

    def _add_up(self, unit: str, block: int) -> Receipt:
        layout = self._build.array("features").layout
        values = np.hstack([read_block(self._graph, table, layout, block) for table in self.tables])
        is_known = np.isfinite(values)
        split = self._build.array("split").read(0)[slice(*layout.bounds(block)), None]
        sums = [
            total
            for where in (is_known & (split == Split.TRAIN), is_known)
            for total in (values.sum(axis=0, dtype=np.float64, where=where), where.sum(axis=0))
        ]
        return Receipt(unit=unit, chunks=self._build.array("sums").write(block, np.array(sums)))

    def _write(self, array: StoredArray, unit: str, block: int) -> Receipt:
        start, stop = array.layout.bounds(block)
        parts: list[NDArray[Any]] = []
        filled, is_binary = 0, not self._settings.edge_counts
        for table, first in zip(self.tables, self._starts, strict=False):
            values = read_block(self._graph, table, array.layout, block)
            own = slice(first, first + table.columns)
            if self._fill is not None and (is_missing := np.isnan(values)).any():
                values = np.where(is_missing, self._fill[own], values)
                filled += int(np.count_nonzero(is_missing))
            names = self.names[own] if self._graph.feature_names else None
            for first_row, piece in in_pieces(values, start):
                checked = raw_values.finite_features(table, first_row, piece, names)
                is_binary = is_binary and raw_values.is_binary(checked)
            parts.append(values)
        if self._settings.edge_counts:
            parts.append(self._counts[start:stop])
        features = parts[0] if len(parts) == 1 else np.hstack(parts, dtype=np.float32)

        (width,) = array.layout.row_shape
        chunks: dict[str, ChunkRecord] = {}
        chunk = aligned_empty(len(features) * width, np.float32).reshape(-1, width)
        for lane in range(array.layout.lanes):
            columns = features[:, lane * width : (lane + 1) * width]
            chunk[:, : columns.shape[1]], chunk[:, columns.shape[1] :] = columns, 0
            chunks |= array.write(block, chunk, lane)
        result = {"real_valued": int(not is_binary), "filled": filled}
        return Receipt(unit=unit, chunks=chunks, result=result)
