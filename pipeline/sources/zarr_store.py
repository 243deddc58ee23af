"""Lets Zarr read through `Bytes`, which reaches into zips and notices when a file changes."""

from collections.abc import Mapping
from typing import Any

import zarr
from zarr.abc.store import OffsetByteRequest, RangeByteRequest, SuffixByteRequest
from zarr.core.buffer import Buffer, default_buffer_prototype
from zarr.storage import MemoryStore

from pipeline.sources.archives import Bytes


class _FilesStore(MemoryStore):
    def __init__(self, files: Mapping[str, Bytes]) -> None:
        super().__init__(read_only=True)
        self._files = files

    def get_sync(self, key: str, *, prototype: Any = None, byte_range: Any = None) -> Buffer | None:
        if (file := self._files.get(key)) is None:
            return None
        start, stop = 0, file.size
        match byte_range:
            case RangeByteRequest():
                start, stop = byte_range.start, byte_range.end
            case OffsetByteRequest():
                start = byte_range.offset
            case SuffixByteRequest():
                start = max(stop - byte_range.suffix, 0)
        buffer = (prototype or default_buffer_prototype()).buffer
        return buffer.from_bytes(file.read(start, stop - start))

    async def get(self, key: str, prototype: Any = None, byte_range: Any = None) -> Buffer | None:
        return self.get_sync(key, prototype=prototype, byte_range=byte_range)


def open_array(files: Mapping[str, Bytes], chunks_at_once: int) -> Any:
    zarr.config.set({"async.concurrency": chunks_at_once})
    return zarr.open_array(_FilesStore(files), mode="r")
