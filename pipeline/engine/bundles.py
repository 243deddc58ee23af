"""Writes a bundle in resumable units, beside its final place, and then swaps it in whole."""

import io
import os
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray
from zlib_ng import zlib_ng

from hopmill.bundle import MANIFEST_NAME, FileRecord, Manifest, file_crc32
from hopmill.files import TEMPORARY_SUFFIX, flush_path, rename, replacing, write_text
from hopmill.progress import progress
from pipeline.engine.arrays import StoredArray
from pipeline.engine.budget import Memory
from pipeline.engine.builds import Build, Receipt
from pipeline.engine.direct import write_at, write_shared_at
from pipeline.engine.published import bundle_problem, note_sound
from pipeline.engine.stage import Phase, Task

UNIT_PREFIX = "bundle-"
STAGING_PREFIX = ".partial-"
REPLACED_PREFIX = ".replaced-"
BLOCKS_PER_UNIT = 8
MEASURES = {"size_bytes", "crc32"}


@dataclass(frozen=True)
class BundleArray:
    """A .npy file, made of consecutive blocks of rows."""

    dtype: str
    row_shape: tuple[int, ...]
    block_rows: Sequence[int]
    # A block's rows, in pieces that may share a buffer.
    produce: Callable[[int], Iterable[NDArray[Any]]]
    reads: Sequence[StoredArray] = ()  # Scratch, which may have been freed.

    @property
    def shape(self) -> tuple[int, ...]:
        return (sum(self.block_rows), *self.row_shape)

    @classmethod
    def whole(cls, values: NDArray[Any]) -> "BundleArray":
        return cls(values.dtype.name, values.shape[1:], [len(values)], lambda _: [values])

    @classmethod
    def stacked(cls, arrays: Sequence["BundleArray"]) -> "BundleArray":
        blocks = [(array, block) for array in arrays for block in range(len(array.block_rows))]
        return replace(
            arrays[0],
            block_rows=[array.block_rows[block] for array, block in blocks],
            produce=lambda index: blocks[index][0].produce(blocks[index][1]),
            reads=[stored for array in arrays for stored in array.reads],
        )

    @property
    def header(self) -> bytes:
        buffer = io.BytesIO()
        descr = np.lib.format.dtype_to_descr(np.dtype(self.dtype))
        np.lib.format.write_array_header_1_0(
            buffer, {"descr": descr, "fortran_order": False, "shape": self.shape}
        )
        return buffer.getvalue()

    def offset(self, block: int) -> int:
        row_bytes = np.dtype(self.dtype).itemsize * int(np.prod(self.row_shape))
        return len(self.header) + sum(self.block_rows[:block]) * row_bytes

    @property
    def size_bytes(self) -> int:
        return self.offset(len(self.block_rows))

    def units(self, name: str) -> dict[str, range]:
        blocks = range(len(self.block_rows))
        return {
            f"{UNIT_PREFIX}{name}-{first}": blocks[first : first + BLOCKS_PER_UNIT]
            for first in blocks[::BLOCKS_PER_UNIT]
        }


@dataclass(frozen=True)
class BundleTable:
    """A file of another format, which one unit writes whole."""

    dtype: str
    rows: int
    write: Callable[[BinaryIO], None]


class Donor(NamedTuple):
    """A published bundle that has files which a new one needs."""

    path: Path
    manifest: Manifest


def staging_path(bundle: Path, fingerprint: str) -> Path:
    return bundle.with_name(STAGING_PREFIX + fingerprint)


class BundleWriter:
    def __init__(self, path: Path, build: Build, memory: Memory) -> None:
        self._path, self._build, self._memory = path, build, memory
        self._staging = staging_path(path, build.fingerprint)
        self._arrays: dict[str, BundleArray] = {}
        self._tables: dict[str, BundleTable] = {}
        self._adopted: dict[str, FileRecord] = {}

    def is_published(self) -> bool:
        return bundle_problem(self._path, self._build.fingerprint) is None

    def write(
        self, arrays: Mapping[str, BundleArray], tables: Mapping[str, BundleTable] | None = None
    ) -> Phase:
        """The phase that writes these files, or what an earlier run left of them to write."""
        self._arrays.update(arrays)
        tasks: list[Task] = []
        reads: list[StoredArray] = []
        for name, array in arrays.items():
            file, units = self._staging / f"{name}.npy", array.units(name)
            if not self._build.is_replica and not self._is_sound(file, array, units):
                self._build.revoke(units)
                with replacing(file) as new:
                    new.write(array.header)
                    new.truncate(array.size_bytes)
            tasks += [
                Task.single(unit, _write_blocks, file, array, blocks, self._build.is_replica)
                for unit, blocks in units.items()
            ]
            if not units.keys() <= self._build.receipts.keys():
                reads += array.reads
        for name, table in (tables or {}).items():
            self._tables[name] = table
            tasks.append(self._table_task(name, table))
        return Phase("bundle", tasks, self._memory, reads)

    def adopt(self, donor: Donor, names: Mapping[str, str]) -> bool:
        """Take files of another bundle, under these names, if all of them are sound.

        One whose new name starts with a dot is only to be read, and is not published.
        """
        records = {name: donor.manifest.files[theirs] for name, theirs in names.items()}
        with progress("reusing an earlier bundle", len(names), "files") as advance:
            for name, record in records.items():
                original, expected = donor.path / names[name], record.model_dump(include=MEASURES)
                if not original.is_file() or _measure(original) != expected:
                    return False
                advance(1)
        for name in names:
            _share(self._staging / name, donor.path / names[name])
        self._adopted = {name: record for name, record in records.items() if name[0] != "."}
        return True

    def staged(self, name: str) -> Path:
        return self._staging / name

    def mapped(self, name: str) -> NDArray[Any]:
        """A file that has been written, mapped read-only."""
        return np.asarray(np.load(self.staged(f"{name}.npy"), mmap_mode="r"))

    def publish(self, **description: Any) -> None:
        """`description` holds the manifest's fields, but for the fingerprint and the files."""
        files = {
            f"{name}.npy": _file_record(name, array, self._build)
            for name, array in self._arrays.items()
        }
        files |= self._adopted
        for name, table in self._tables.items():
            written = self._build.receipts[UNIT_PREFIX + name].result
            files[name] = FileRecord(shape=(table.rows,), dtype=table.dtype, **written)
        manifest = Manifest(
            fingerprint=self._build.fingerprint, files=dict(sorted(files.items())), **description
        )
        for stray in self._staging.iterdir():
            if stray.name not in files:
                stray.unlink()
        write_text(self._staging / MANIFEST_NAME, manifest.sealed())
        replaced = self._path.with_name(REPLACED_PREFIX + self._path.name)
        if os.path.lexists(self._path):
            remove_bundle(replaced)
            rename(self._path, replaced)
        rename(self._staging, self._path)
        note_sound(self._path, manifest)

    def _table_task(self, name: str, table: BundleTable) -> Task:
        file, unit = self._staging / name, UNIT_PREFIX + name
        if not self._build.is_replica and (receipt := self._build.receipts.get(unit)):
            self._salvage(file)
            if not file.exists() or _measure(file) != receipt.result:
                self._build.revoke([unit])

        def run(unit: str) -> Receipt:
            with replacing(file) as new:
                table.write(new)
            return Receipt(unit=unit, result=_measure(file))

        return Task.single(unit, run)

    def _is_sound(self, file: Path, array: BundleArray, units: Mapping[str, range]) -> bool:
        """Whether the file still holds what the receipts of its finished units say."""
        receipts = self._build.receipts
        if is_finished := units.keys() <= receipts.keys():
            self._salvage(file)
        if not file.exists() or file.stat().st_size != array.size_bytes:
            return False
        if not is_finished and file.stat().st_nlink > 1:  # Another bundle's is never written to.
            return False
        return file_crc32(file, 0, len(array.header)) == zlib_ng.crc32(array.header) and all(
            file_crc32(file, array.offset(blocks.start), array.offset(blocks.stop))
            == receipts[unit].result["crc32"]
            for unit, blocks in units.items()
            if unit in receipts
        )

    def _salvage(self, file: Path) -> None:
        """When a published bundle is damaged, its other files need not be written again."""
        if not file.exists() and (self._path / file.name).is_file():
            _share(file, self._path / file.name)


def sweep(bundles: Path, live_fingerprints: Collection[str]) -> None:
    """Delete replaced bundles, and unfinished ones whose build has gone."""
    for path in bundles.glob(".*"):
        abandoned = path.name.removeprefix(STAGING_PREFIX) not in (path.name, *live_fingerprints)
        if path.name.endswith(TEMPORARY_SUFFIX) and path.is_file():
            path.unlink()
        elif abandoned or (path.name.startswith(REPLACED_PREFIX) and not path.is_file()):
            remove_bundle(path)


def remove_bundle(path: Path) -> None:
    if path.is_symlink():  # A bundle that was moved to another disk is left as it is.
        path.unlink()
    elif path.exists():
        shutil.rmtree(path)


def _write_blocks(
    unit: str, path: Path, array: BundleArray, blocks: range, is_on_cluster: bool
) -> Receipt:
    crc32 = 0

    def pieces() -> Iterator[NDArray[Any]]:
        nonlocal crc32
        for block in filter(array.block_rows.__getitem__, blocks):
            for piece in array.produce(block):
                data = np.ascontiguousarray(piece, array.dtype)
                crc32 = zlib_ng.crc32(data.data, crc32)
                yield data

    start, stop = array.offset(blocks.start), array.offset(blocks.stop)
    write = write_shared_at if is_on_cluster else write_at
    write(path, start, stop - start, pieces())
    flush_path(path)
    return Receipt(unit=unit, result={"crc32": crc32})


def _share(path: Path, original: Path) -> None:
    """A hard link takes no room. Where there can be none, a copy."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    try:
        os.link(original, path)
    except OSError:
        with original.open("rb") as source, replacing(path) as file:
            shutil.copyfileobj(source, file)


def _measure(path: Path) -> dict[str, int]:
    size_bytes = path.stat().st_size
    return {"size_bytes": size_bytes, "crc32": file_crc32(path, 0, size_bytes)}


def _file_record(name: str, array: BundleArray, build: Build) -> FileRecord:
    crc32 = zlib_ng.crc32(array.header)
    for unit, blocks in array.units(name).items():
        size_bytes = array.offset(blocks.stop) - array.offset(blocks.start)
        crc32 = zlib_ng.crc32_combine(crc32, build.receipts[unit].result["crc32"], size_bytes)
    return FileRecord(
        shape=array.shape, dtype=array.dtype, size_bytes=array.size_bytes, crc32=crc32
    )
