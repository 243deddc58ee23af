"""A whole graph as a Zarr group: edge_index and, optionally, node_feat, node_label and split."""

import base64
import json
import math
import re
import struct
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hopmill.errors import InputError
from pipeline.config import AS_GIVEN
from pipeline.engine.shared import Shared, Workspace
from pipeline.sources.archives import Bytes, DamagedFileError
from pipeline.sources.base import (
    PIECE_VALUES,
    Access,
    ArrayFile,
    ArraySource,
    GraphShape,
    RawGraph,
    Source,
)
from pipeline.sources.folders import Folder

ARRAYS = ("edge_index", "node_feat", "node_label", "split")
IN_PLACE_BYTES = 80_000_000  # The most memory for one read of features that stay in place.
VALUE_SECONDS = 6e-9
CHUNKS_AT_ONCE = 2
METADATA_NAMES = ("zarr.json", ".zarray")
# Zarr would load any codec that the metadata names, and some of those unpickle their input.
CODECS = {
    *("bytes", "transpose", "sharding_indexed", "crc32c", "crc32", "adler32", "fletcher32"),
    *("blosc", "zstd", "gzip", "zlib", "lz4", "bz2", "lzma", "shuffle", "delta", "packbits"),
    *("bitround", "quantize", "fixedscaleoffset", "astype"),
}

UNPACKING_BYTES_PER_VALUE = 11  # The float64 copy, and the masks of the missing values.


def find_zarr(folder: Folder) -> Source | None:
    is_group = {"zarr.json", ".zgroup"} & set(folder.names)
    return ZarrSource(folder) if is_group else None


class ZarrSource(ArraySource):
    is_own = True
    library_bytes = 20_000_000
    # Its features are numbers that were prepared elsewhere.
    settings: Mapping[str, Any] = AS_GIVEN

    def __init__(self, folder: Folder) -> None:
        self.name = folder.name
        found = {name: folder.child(name) for name in ARRAYS}
        self._files = {
            name: dict(array.walk()) for name, array in found.items() if isinstance(array, Folder)
        }
        self.contents = {
            name: [each for key, file in files.items() for each in (key, file.origin)]
            + _packing_mark(files)
            for name, files in self._files.items()
        }
        self.files = {
            name: {f"{name}/{key}": file.origin for key, file in files.items()}
            for name, files in self._files.items()
        }
        self._tables: dict[str, ZarrTable] = {}
        self.unused = [name for name in folder.names if name not in ARRAYS and "." not in name]
        if ARRAYS[0] not in self._files:
            self.missing = f"{folder.name}/{ARRAYS[0]} is missing"

    def would_read(self, name: str, path: str | None) -> bool:
        """A chunk counts if it lies inside the array, where Zarr would read zeros in its place."""
        if path is None:
            return name in ARRAYS
        folder, _, key = path.partition("/")
        place = re.findall("[0-9]+", key)
        has_metadata = any(each in self._files.get(name, {}) for each in METADATA_NAMES)
        if not (folder == name and place and has_metadata):
            return folder == name
        grid = self._table(name).file_grid
        return all(int(index) < count for index, count in zip(place, grid, strict=False))

    def _table(self, name: str) -> "ZarrTable":
        if name not in self._tables:
            self._tables[name] = ZarrTable(
                f"{self.name}/{name}", self._files[name], transposed=name == ARRAYS[0]
            )
        return self._tables[name]

    @cached_property
    def graph(self) -> RawGraph:
        tables = {name: self._table(name) for name in self._files}
        edges, features, labels, split = map(tables.get, ARRAYS)
        if edges is None or edges.columns != 2 or len(edges.shape) != 2:
            raise InputError(f"{self.name}/edge_index must have shape (2, edges).")
        if (first := features or labels or split) is None:
            raise InputError(
                f"{self.name} needs node_feat, node_label or split, to give the number of nodes."
            )
        for table in filter(None, (labels, split)):
            table.check_rows(first.rows, first.name)
        columns = features.columns if features else 0, labels.columns if labels else 1
        return RawGraph(
            GraphShape(first.rows, edges.rows, columns[0], first.rows, columns[1]),
            edges,
            [features] if features else [],
            labels,
            split,
            counts_from=first.name,
        )


class ZarrTable(ArrayFile):
    def __init__(self, name: str, files: Mapping[str, Bytes], transposed: bool) -> None:
        from pipeline.sources.zarr_store import open_array

        self._array = Shared(open_array, files, CHUNKS_AT_ONCE)
        try:
            for metadata in METADATA_NAMES:
                if other := set(_codecs(_read_json(files, metadata))) - CODECS:
                    raise ValueError(f"it uses the codec {min(other)}, which is not allowed")
            array, self._packing = self._array.get(), _read_packing(files)
        except InputError:
            raise
        except Exception as error:  # Zarr raises many kinds on metadata that it cannot use.
            raise InputError(f"{name} cannot be opened as a Zarr array: {error}.") from error
        super().__init__(name, array.shape, array.dtype, transposed)
        self.chunk_rows, self.chunk_columns = self._rows_and_columns(array.chunks)
        self._shard_values = math.prod(array.shards or [0])
        sizes = zip(array.shape, array.shards or array.chunks, strict=True)
        self.file_grid = [
            -(-length // max(step, 1)) for length, step in sizes
        ]  # Files along each axis.

    def read_bytes(self, rows: int, columns: int | None = None) -> int:
        # Zarr holds each chunk both compressed and not, and may hold a whole shard.
        chunk = self.chunk_rows * self.chunk_columns
        values = rows * (columns or self.columns)
        whole = values + self._shard_values
        stored_bytes = (2 * whole + 3 * CHUNKS_AT_ONCE * chunk) * self._dtype.itemsize
        unpacked_bytes = 0 if self._packing.is_plain else values * UNPACKING_BYTES_PER_VALUE
        return int(stored_bytes + unpacked_bytes)

    def access(self, block_rows: int, lane_columns: int) -> Access | None:
        """Each read must take little that is not wanted."""
        if self.chunk_columns <= lane_columns:
            rows, columns, piece_rows = block_rows, lane_columns, 0
        else:
            rows = piece_rows = self.chunk_rows * max(
                PIECE_VALUES // self.columns // self.chunk_rows, 1
            )
            columns = self.columns
        if self.chunk_rows > 2 * block_rows or self.read_bytes(rows, columns) > IN_PLACE_BYTES:
            return None
        memory_bytes = self.read_bytes(rows, columns) + 8 * rows * columns
        is_whole = lane_columns < self.columns <= self.chunk_columns
        return Access(memory_bytes, VALUE_SECONDS, piece_rows, reads_whole_rows=is_whole)

    def read_columns(self, start: int, stop: int, columns: slice, space: Workspace) -> NDArray[Any]:
        return self.read(start, stop, columns)

    def read(self, start: int, stop: int, columns: slice = slice(None)) -> NDArray[Any]:
        where = (slice(start, stop), columns)[: len(self.shape)]
        try:
            values: NDArray[Any] = self._array.get()[where[::-1] if self._transposed else where]
        except (InputError, OSError, MemoryError):
            raise
        except Exception as error:  # Each codec has errors of its own.
            problem = f"has a damaged chunk in rows {start:,} to {stop:,} ({error})"
            raise DamagedFileError(self.name, problem) from error
        values = self._packing.unpack(values)
        return values.T if self._transposed else values[:, None] if values.ndim == 1 else values


@dataclass(frozen=True)
class Packing:
    """Attributes that change what an array's numbers mean, as xarray and netCDF write them.

    They are those of the CF conventions, sections 2.5.1 (missing data) and 8.1 (packed data).
    """

    missing: tuple[float, ...] = ()
    lowest: float = -math.inf  # A stored number outside these is missing too.
    highest: float = math.inf
    scale: float = 1
    offset: float = 0
    kind: str | None = None  # "u" or "i", for integers that are stored as the other kind.

    @classmethod
    def of(cls, metadata: Mapping[str, Any], attributes: Mapping[str, Any]) -> "Packing":
        """Raises ValueError for an attribute that cannot be honoured."""

        def numbers(key: str, default: list[float], count: int | None = None) -> list[float]:
            if (given := attributes.get(key)) is None:
                return default
            try:
                found = [*map(_number, given if isinstance(given, list) else [given])]
            except (TypeError, ValueError, struct.error):
                found = []
            if not found or count not in (None, len(found)):
                wanted = {1: "one number", 2: "two numbers", None: "numbers"}[count]
                raise ValueError(f"its attribute {key} must be {wanted}, and is {given!r:.60}")
            return found

        # In Zarr 2, xarray stores _FillValue as the array's fill value. A fill value of 0 is only
        # Zarr's default, and does not mean that zeros are missing.
        is_xarrays = metadata.get("zarr_format") == 2 and "_ARRAY_DIMENSIONS" in attributes
        fill = metadata.get("fill_value") if is_xarrays else None
        missing = numbers("_FillValue", [_number(fill)] if fill else [])
        missing += numbers("missing_value", [])
        lowest, highest = numbers("valid_range", [-math.inf, math.inf], 2)
        return cls(
            missing=tuple(value for value in missing if not math.isnan(value)),
            lowest=numbers("valid_min", [lowest], 1)[0],
            highest=numbers("valid_max", [highest], 1)[0],
            scale=numbers("scale_factor", [1], 1)[0],
            offset=numbers("add_offset", [0], 1)[0],
            kind={"true": "u", "false": "i"}.get(str(attributes.get("_Unsigned")).lower()),
        )

    @property
    def is_plain(self) -> bool:
        return self == Packing()

    def unpack(self, stored: NDArray[Any]) -> NDArray[Any]:
        """The numbers that are meant, with NaN for those that are missing."""
        if self.is_plain:
            return stored
        is_missing = np.zeros(stored.shape, bool)
        for value in self.missing:
            is_missing |= stored == value
        if self.kind and stored.dtype.kind in "iu":
            stored = stored.astype(f"{self.kind}{stored.dtype.itemsize}")
        is_missing |= (stored < self.lowest) | (stored > self.highest)
        values = stored.astype(np.float64)
        values *= self.scale
        values += self.offset
        values[is_missing] = np.nan
        return values


def _number(value: Any) -> float:
    if isinstance(value, int | float):
        return value  # A large integer stays exact.
    try:
        return float(value)
    except ValueError:  # In Zarr 3, xarray writes a float's eight bytes in base 64.
        return float(struct.unpack("<d", base64.b64decode(value, validate=True))[0])


def _read_packing(files: Mapping[str, Bytes]) -> Packing:
    metadata = _read_json(files, *METADATA_NAMES)
    return Packing.of(metadata, metadata.get("attributes") or _read_json(files, ".zattrs"))


def _read_json(files: Mapping[str, Bytes], *names: str) -> Any:
    file = next(filter(None, map(files.get, names)), None)
    return json.loads(file.read(0, file.size)) if file else {}


def _packing_mark(files: Mapping[str, Bytes]) -> list[str]:
    """Makes a store stale if it was ingested by a version that ignored the array's packing."""
    with suppress(ValueError, TypeError, AttributeError):  # Opening the array says what is wrong.
        if _read_packing(files).is_plain:
            return []
    return ["unpacked"]


def _codecs(metadata: Any) -> Iterator[str]:
    """The codecs that Zarr 2's or 3's metadata names, at any depth."""
    for key in ("codecs", "index_codecs", "filters", "compressor"):
        listed = metadata.get(key) or []
        for codec in listed if isinstance(listed, list) else [listed]:
            named: Any = {"name": codec} if isinstance(codec, str) else codec
            for name in filter(None, (named.get("name"), named.get("id"))):
                yield str(name).removeprefix("numcodecs.")
            if "id" in (configuration := named.get("configuration", {})):
                yield str(configuration["id"])
            yield from _codecs(configuration)
