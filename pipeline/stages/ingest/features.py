"""The stored features: the given columns, filled and encoded, or random ones; and edge counts."""

from dataclasses import replace
from functools import reduce
from operator import or_
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hopmill.columns import COUNT_NAMES, Column
from pipeline.engine.arrays import StoredArray
from pipeline.engine.builds import Receipt
from pipeline.engine.phases import Work
from pipeline.engine.shared import Shared
from pipeline.kernels.csr import count_ends
from pipeline.stages.ingest.blocks import block_units, finite_features, in_pieces, read_block
from pipeline.stages.ingest.encoding import Encoder
from pipeline.stages.ingest.storing import Storing

# A piece of a wide table has few rows, and a curve is applied to one column of a piece at a time.
LEAST_PIECE_ROWS = 32
CHANGES = ("filled", "clipped")


class FeatureWriter:
    def __init__(self, storing: Storing, columns: list[Column], kept: list[StoredArray]) -> None:
        """`columns` and `kept` are what `ColumnFitter` has fitted, and the values that it kept."""
        self._storing, self._columns, self._kept = storing, columns, kept
        self._array, self._names = storing.arrays["features"], storing.feature_names
        self._encoders: list[Encoder] = []
        if any(column.fill is not None or column.limits for column in columns):
            self._encoders = [Encoder([columns[p] for p in places]) for _, places in storing.tables]
        self._counts = Shared(_count_edges, storing.arrays["edges"], storing.graph.shape.nodes)

    def work(self) -> list[Work]:
        storing, (first_table, _) = self._storing, self._storing.tables[0]
        stream = None if self._kept else first_table.stream
        work = block_units("features", stream, self._array.layout, self._write)
        edges = [storing.arrays["edges"]] if storing.settings.edge_counts else []
        return [replace(each, reads=[*edges, *self._kept]) for each in work]

    def result_fields(self) -> dict[str, Any]:
        build = self._storing.build
        fields = {
            "given_features": self._storing.graph.shape.features,
            "feature_names": self._names,
            "binary_features": not build.total("real_valued"),
            "columns": [c.model_dump(mode="json", exclude_defaults=True) for c in self._columns],
            "curves": {column.name: column.curve.kind for column in self._columns if column.curve},
            "left_out_features": self._storing.left_out,
        }
        for change in CHANGES:
            mask = reduce(or_, (int(each, 16) for each in build.all_found(f"{change}_mask")), 0)
            names = [name for place, name in enumerate(self._names) if mask >> place & 1]
            fields |= {f"{change}_values": build.total(change), f"{change}_features": names}
        return fields

    def _write(self, block: int) -> Receipt:
        features, found = self._features(block)
        return Receipt(chunks=self._array.write_lanes(block, features), found=found)

    def _features(self, block: int) -> tuple[NDArray[Any], dict[str, Any]]:
        """A block's features, checked, and what its receipt says of them."""
        storing, layout, width = self._storing, self._array.layout, len(self._names)
        (start, stop), (_, first_places) = layout.bounds(block), storing.tables[0]
        # One table that needs no change is not copied.
        is_copied = bool(self._encoders) or not np.array_equal(first_places, np.arange(width))
        features = np.empty((stop - start if is_copied else 0, width), np.float32)
        changes = np.zeros((len(CHANGES), width), np.int64)
        is_binary = not storing.settings.edge_counts
        for index, (table, places) in enumerate(storing.tables):
            if self._kept:
                values = self._kept[index].read(block)
            else:
                values = read_block(storing.graph, table, layout, block)
            names = [self._names[p] for p in places] if storing.graph.feature_names else None
            for first, piece in in_pieces(values, 0, LEAST_PIECE_ROWS if self._encoders else 1):
                if self._encoders:
                    piece, counts = self._encoders[index].encode(piece)
                    changes[:, places] += counts
                checked = finite_features(table, start + first, piece, names)
                is_binary = is_binary and bool(((checked == 0) | (checked == 1)).all())
                if is_copied:
                    features[first : first + len(piece), places] = checked
        if storing.settings.edge_counts:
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
