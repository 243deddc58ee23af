"""A whole graph as a Zarr group: edge_index and, optionally, node_feat, node_label and split."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from numpy.typing import NDArray

from hopmill.errors import InputError
from pipeline.sources.archives import Bytes, DamagedFileError
from pipeline.sources.base import ArraySource, GraphShape, RawGraph, Source, Table
from pipeline.sources.folders import Folder

ARRAYS = ("edge_index", "node_feat", "node_label", "split")
IN_PLACE_BYTES = 80_000_000  # The most for one read of features that are not copied.
METADATA_NAMES = ("zarr.json", ".zarray")
# Zarr would load any codec that the metadata names, and some of those unpickle their input.
CODECS = {
    *("bytes", "transpose", "sharding_indexed", "crc32c", "crc32", "adler32", "fletcher32"),
    *("blosc", "zstd", "gzip", "zlib", "lz4", "bz2", "lzma", "shuffle", "delta", "packbits"),
    *("bitround", "quantize", "fixedscaleoffset", "astype"),
}


def find_zarr(folder: Folder) -> Source | None:
    is_group = {"zarr.json", ".zgroup"} & set(folder.names)
    return ZarrSource(folder) if is_group else None


class ZarrSource(ArraySource):
    is_own = True
    library_bytes = 20_000_000 + IN_PLACE_BYTES

    @property
    def settings(self) -> Mapping[str, Any]:
        """Its features are numbers that were prepared elsewhere, and may be read in place."""
        return {"ingest": {"encode": False}}

    def __init__(self, folder: Folder) -> None:
        self.name = folder.name
        found = {name: folder.child(name) for name in ARRAYS}
        self._files = {
            name: dict(array.walk()) for name, array in found.items() if isinstance(array, Folder)
        }
        self.contents = {
            name: [part for key, file in files.items() for part in (key, file.origin)]
            for name, files in self._files.items()
        }
        self._unused = [name for name in folder.names if name not in ARRAYS and "." not in name]
        if ARRAYS[0] not in self._files:
            self.missing = f"{folder.name}/{ARRAYS[0]} is missing"

    @property
    def unused(self) -> Sequence[str]:
        return self._unused

    @cached_property
    def graph(self) -> RawGraph:
        tables = {
            name: ZarrTable(f"{self.name}/{name}", files, transposed=name == ARRAYS[0])
            for name, files in self._files.items()
        }
        edges, features, labels, split = map(tables.get, ARRAYS)
        if edges is None or edges.columns != 2:
            raise InputError(f"{self.name}/edge_index must have shape (2, edges).")
        if (first := features or labels or split) is None:
            raise InputError(
                f"{self.name} needs node_feat, node_label or split, to give the number of nodes."
            )
        for table in filter(None, (labels, split)):
            if table.rows != first.rows:
                raise InputError(
                    f"{table.name} has {table.rows:,} rows, and {first.name} {first.rows:,}."
                )
        columns = features.columns if features else 0, labels.columns if labels else 1
        return RawGraph(
            GraphShape(first.rows, edges.rows, columns[0], first.rows, columns[1]),
            edges,
            [features] if features else [],
            labels,
            split,
            counts_from=first.name,
        )


class ZarrTable(Table):
    """With `transposed`, the array's columns are the table's rows."""

    def __init__(self, name: str, files: Mapping[str, Bytes], transposed: bool) -> None:
        from pipeline.sources.zarr_store import open_array

        self.name, self._transposed = name, transposed
        try:
            for metadata in filter(None, map(files.get, METADATA_NAMES)):
                if other := set(_codecs(json.loads(metadata.read(0, metadata.size)))) - CODECS:
                    raise ValueError(f"it uses the codec {min(other)}, which is not allowed")
            self._array = array = open_array(files)
        except InputError:
            raise
        except Exception as error:  # Zarr raises many kinds on metadata that it cannot use.
            raise InputError(f"{name} cannot be opened as a Zarr array: {error}.") from error
        if array.dtype.kind not in "biuf" or array.ndim not in (1 + transposed, 2):
            raise InputError(
                f"{name} must be a vector or a matrix of numbers, and is an array of "
                f"{array.dtype} with shape {array.shape}."
            )
        step = -1 if transposed else 1
        self.rows, self.columns = (*array.shape, 1)[:2][::step]
        self.chunk_rows, self.chunk_columns = (*array.chunks, 1)[:2][::step]

    def read_bytes(self, rows: int, columns: int | None = None) -> int:
        from pipeline.sources.zarr_store import CHUNKS_AT_ONCE

        # A chunk is there packed and unpacked, and of a shard all that the block touches.
        chunk = self.chunk_rows * self.chunk_columns
        whole = rows * (columns or self.columns) + math.prod(self._array.shards or [0])
        return int((2 * whole + 3 * CHUNKS_AT_ONCE * chunk) * self._array.dtype.itemsize)

    def read(self, start: int, stop: int, columns: slice = slice(None)) -> NDArray[Any]:
        where = (slice(start, stop), columns)[: self._array.ndim]
        try:
            values: NDArray[Any] = self._array[where[::-1] if self._transposed else where]
        except (InputError, OSError, MemoryError):
            raise
        except Exception as error:  # Each codec has errors of its own.
            raise DamagedFileError(
                self.name, f"has a damaged chunk in rows {start:,} to {stop:,} ({error})"
            ) from error
        return values.T if self._transposed else values[:, None] if values.ndim == 1 else values

    def place(self, row: int) -> str:
        return f"{self.name}, {'column' if self._transposed else 'row'} {row}"


def _codecs(metadata: Any) -> Iterator[str]:
    """Those that Zarr 2's or 3's metadata names, at any depth."""
    for key in ("codecs", "index_codecs", "filters", "compressor"):
        listed = metadata.get(key) or []
        for codec in listed if isinstance(listed, list) else [listed]:
            named: Any = {"name": codec} if isinstance(codec, str) else codec
            for name in filter(None, (named.get("name"), named.get("id"))):
                yield str(name).removeprefix("numcodecs.")
            if "id" in (configuration := named.get("configuration", {})):
                yield str(configuration["id"])
            yield from _codecs(configuration)
