"""Hashes of raw files, remembered for as long as a file's size and times stay the same."""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import xxhash
from pydantic import BaseModel

from hopmill.limits import core_limit
from hopmill.progress import progress, say
from hopmill.sizes import MEGABYTE
from pipeline.engine.records import read_record, write_record
from pipeline.sources.archives import signature

PIECE_BYTES = 256 * MEGABYTE
HASHED_BYTES_PER_S = 2e9  # For a forecast.
MAX_THREADS = 4  # More would only make a disk seek.
# File times come from a coarse clock, so a write this soon after another may not change them.
SETTLING_NS = 50_000_000


class KnownHashes(BaseModel):
    by_signature: dict[str, str] = {}


class RawHashes:
    # `plan` sets this limit. If there is more to hash, the files count as changed and are not read.
    most_megabytes: int | None = None

    def __init__(self, path: Path) -> None:
        self._path = path
        self._saved = (read_record(path, KnownHashes) or KnownHashes()).by_signature
        self._current: dict[str, str] = {}

    def of(self, files: Sequence[Path]) -> dict[Path, str]:
        """Each file's hash. Only those that were written since the last time are read."""
        signatures = {file: _signature(file) for file in files}
        known = self._saved | self._current
        self._current = {key: known[key] for key in signatures.values() if key in known}
        unknown = [file for file in signatures if signatures[file] not in self._current]
        if self.most_megabytes is not None and _megabytes(unknown) > self.most_megabytes:
            say(f"{unknown[0]} has been written or copied. This takes its content to be new.")
        else:
            self._current |= {signatures[file]: hash_ for file, hash_ in _hash_all(unknown).items()}
        return {file: self._current.get(key, "unread") for file, key in signatures.items()}

    def seconds_left(self, files: Sequence[Path]) -> float:
        """To hash those that the last run did not."""
        unknown = [file for file in files if _signature(file) not in self._saved]
        return sum(file.stat().st_size for file in unknown) / HASHED_BYTES_PER_S

    def recheck(self, files: Sequence[Path]) -> list[Path]:
        """Hash them all again. Returns those whose content has changed, but not their times."""
        hashes = _hash_all(files)
        self._current = {_signature(file): hash_ for file, hash_ in hashes.items()}
        return [f for f, hash_ in hashes.items() if self._saved.get(_signature(f), hash_) != hash_]

    @property
    def saved_files(self) -> list[tuple[str, str]]:
        """The bare name and the hash of each file that the last run found."""
        return [(key.rsplit(" ", 4)[0], hash_) for key, hash_ in self._saved.items()]

    def save(self) -> None:
        if self._current and self._current != self._saved:
            write_record(self._path, KnownHashes(by_signature=self._current))
            self._saved = self._current


def _megabytes(files: Sequence[Path]) -> int:
    return sum(-(-file.stat().st_size // MEGABYTE) for file in files)


def _hash_all(files: Sequence[Path]) -> dict[Path, str]:
    """A file is hashed in pieces, so that one large file keeps several cores busy."""
    digests = {file: xxhash.xxh3_128() for file in files}
    age_ns = time.time_ns() - max((file.stat().st_ctime_ns for file in files), default=0)
    time.sleep(min(max(SETTLING_NS - age_ns, 0), SETTLING_NS) / 1e9)
    pieces = [(f, start) for f in digests for start in range(0, f.stat().st_size, PIECE_BYTES)]
    with (
        progress("hashing the raw files", _megabytes(files), "MB") as advance,
        ThreadPoolExecutor(min(core_limit(), MAX_THREADS)) as pool,
    ):
        for (file, _), (digest, megabytes) in zip(pieces, pool.map(_hash, pieces), strict=True):
            digests[file].update(digest)
            advance(megabytes)
    return {file: digest.hexdigest() for file, digest in digests.items()}


def _hash(piece: tuple[Path, int]) -> tuple[bytes, int]:
    digest, buffer, megabytes = xxhash.xxh3_128(), memoryview(bytearray(MEGABYTE)), 0
    with piece[0].open("rb") as stream:
        stream.seek(piece[1])
        while megabytes * MEGABYTE < PIECE_BYTES and (size := stream.readinto(buffer)):
            digest.update(buffer[:size])
            megabytes += 1
    return digest.digest(), megabytes


def _signature(file: Path) -> str:
    """It leaves out the file's folder, so it stays the same when the root is moved."""
    return f"{file.name} {signature(file.stat())}"
