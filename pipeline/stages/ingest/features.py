"""Puts the features together from their parts, and writes them."""

from dataclasses import replace
from functools import partial, reduce
from operator import or_
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hopmill.columns import COUNT_NAMES, Column
from pipeline.engine.arrays import StoredArray
from pipeline.engine.builds import Receipt
from pipeline.engine.phases import Work
from pipeline.engine.shared import Shared
from pipeline.kernels.csr import count_ends
from pipeline.stages.ingest.blocks import block_units, finite_features, in_pieces, read_rows
from pipeline.stages.ingest.encoding import Encoder
from pipeline.stages.ingest.parts import Part, rows_among, stream_at
from pipeline.stages.ingest.storing import Storing, check_distinct

# A piece of a wide table has few rows, and a curve is applied to one column of a piece at a time.
LEAST_PIECE_ROWS = 32
CHANGES = ("filled", "clipped")


class _Placed(NamedTuple):
    """A part, and where its columns go among the features."""

    part: Part
    places: slice | NDArray[np.int64]
    encoder: Encoder | None
    flags: dict[int, int]  # For some of its columns, the feature that says where they are missing.


class FeatureWriter:
    def __init__(
        self, storing: Storing, columns: list[Column], numbers: list[Part], ready: list[Part]
    ) -> None:
        """`numbers` are yet to be encoded as `columns` say. The random features need no column."""
        if storing.like:
            by_name = {column.name: column for column in columns}
            columns = [by_name[name] for name in storing.columns_of_run]
        self._storing, self.columns, self.parts = storing, columns, [*numbers, *ready]
        described = {column.name: column for column in columns}
        self.names = [column.name for column in columns]
        self.names += [n for part in storing.random for n in part.names if n not in described]
        self.names += COUNT_NAMES if storing.settings.adds_plain_counts else ()
        check_distinct(self.names)
        self.geometry = storing.geometry_with(len(self.names))
        self.array: StoredArray = storing.build.new_array(
            "features", self.geometry.features, row="node"
        )

        places = {name: place for place, name in enumerate(self.names)}
        flags = {column.flag_of: places[column.name] for column in columns if column.flag_of}
        self._placed = [_Placed(part, _places(part, places), None, {}) for part in ready]
        for part in numbers:
            its = [described[name] for name in part.names]
            is_changed = any(column.fill is not None or column.limits for column in its)
            flagged = {at: flags[name] for at, name in enumerate(part.names) if name in flags}
            encoder = Encoder(its) if is_changed else None
            self._placed.append(_Placed(part, _places(part, places), encoder, flagged))
        self._counts = Shared(_count_edges, storing.edges.pairs, storing.graph.shape.nodes)

    @property
    def is_as_given(self) -> bool:
        """Whether one table has all the features, in their order."""
        return len(self.parts) == 1 and list(self.parts[0].names) == self.names

    def work(self) -> list[Work]:
        stream = partial(stream_at, self.parts)
        work = block_units("features", stream, self.array.layout, self._write)
        reads = [self._storing.edges.pairs] if self._storing.settings.adds_plain_counts else []
        reads += [array for part in self.parts for array in part.scratch]
        return [replace(each, reads=reads) for each in work]

    def result_fields(self) -> dict[str, Any]:
        build = self._storing.build
        fields = {
            "given_features": self._storing.graph.shape.features,
            "feature_names": self.names,
            "binary_features": not build.total("real_valued"),
            "has_random_features": bool(self._storing.random),
            "columns": [c.model_dump(mode="json", exclude_defaults=True) for c in self.columns],
            "curves": {column.name: column.curve.kind for column in self.columns if column.curve},
            "left_out_features": self._storing.left_out,
        }
        for change in CHANGES:
            mask = reduce(or_, (int(each, 16) for each in build.all_found(f"{change}_mask")), 0)
            names = [name for place, name in enumerate(self.names) if mask >> place & 1]
            fields |= {f"{change}_values": build.total(change), f"{change}_features": names}
        return fields

    def _write(self, block: int) -> Receipt:
        features, found = self._features(block)
        return Receipt(chunks=self.array.write_lanes(block, features), found=found)

    def _features(self, block: int) -> tuple[NDArray[Any], dict[str, Any]]:
        """A block's features, checked, and what its receipt says of them."""
        graph, (start, stop) = self._storing.graph, self.array.layout.bounds(block)
        # One table that needs no change is not copied.
        only = self._placed[0]
        is_copied = not self.is_as_given or only.encoder is not None or only.part.is_packed
        features = np.zeros((stop - start if is_copied else 0, len(self.names)), np.float32)
        changes = np.zeros((len(CHANGES), len(self.names)), np.int64)
        is_binary = not self._storing.settings.adds_plain_counts
        for part, places, encoder, flags in self._placed:
            first, last = rows_among(part.nodes, start, stop)
            if first == last:
                continue
            values = read_rows(graph, part.table, first, last, len(part.nodes))
            out = features[part.nodes.start + first - start :][: last - first]
            if part.is_packed:
                packed = values.view(np.uint8)
                out[:, places] = np.unpackbits(packed, 1, len(part.names), bitorder="little")
                continue
            for column, place in flags.items():
                out[:, place] = np.isnan(values[:, column])
            names = part.names if graph.feature_names else None
            for row, piece in in_pieces(values, 0, LEAST_PIECE_ROWS if encoder else 1):
                if encoder:
                    piece, counts = encoder.encode(piece)
                    changes[:, places] += counts
                checked = finite_features(part.table, first + row, piece, names)
                is_binary = is_binary and bool(((checked == 0) | (checked == 1)).all())
                if is_copied:
                    out[row : row + len(piece), places] = checked
        if self._storing.settings.adds_plain_counts:
            features[:, -len(COUNT_NAMES) :] = self._counts.get()[start:stop]

        found: dict[str, Any] = {"real_valued": int(not is_binary)}
        for change, counts in zip(CHANGES, changes, strict=True):
            # A bit for each column, as a list of thousands would swell every receipt.
            bits = np.packbits(counts > 0, bitorder="little").tobytes()
            mask = int.from_bytes(bits, "little")
            found |= {change: int(counts.sum()), f"{change}_mask": f"{mask:x}"}
        return (features if is_copied else values), found


def _places(part: Part, places: dict[str, int]) -> slice | NDArray[np.int64]:
    """A slice if they follow one another, as it is far quicker to copy to."""
    found = np.array([places[name] for name in part.names])
    return slice(found[0], found[-1] + 1) if (np.diff(found) == 1).all() else found


def _count_edges(edges: StoredArray, nodes: int) -> NDArray[np.int64]:
    counts = np.zeros((nodes, len(COUNT_NAMES)), np.int64)
    for block in edges.read_blocks():
        count_ends(block, counts)
    return counts
