"""Hashes of raw files, remembered for as long as a file's size and times stay the same."""

import time
from collections.abc import Sequence
from pathlib import Path

import xxhash
from pydantic import BaseModel

from hopmill.progress import progress
from pipeline.engine.records import read_record, write_record
from pipeline.sources.archives import signature

MEGABYTE = 10**6
# File times come from a coarse clock, so a write this soon after another may not change them.
SETTLING_NS = 50_000_000


class KnownHashes(BaseModel):
    by_signature: dict[str, str] = {}


class RawHashes:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._saved = (read_record(path, KnownHashes) or KnownHashes()).by_signature
        self._current: dict[str, str] = {}

    def of(self, files: Sequence[Path]) -> dict[Path, str]:
        signatures = {file: _signature(file) for file in files}
        unknown = [file for file in signatures if signatures[file] not in self._saved]
        self._current = {key: self._saved[key] for key in signatures.values() if key in self._saved}
        megabytes = sum(-(-file.stat().st_size // MEGABYTE) for file in unknown)
        with progress("hashing the raw files", megabytes, "MB") as advance:
            for file in unknown:
                age_ns = time.time_ns() - file.stat().st_ctime_ns
                time.sleep(min(max(SETTLING_NS - age_ns, 0), SETTLING_NS) / 1e9)
                digest, buffer = xxhash.xxh3_128(), memoryview(bytearray(MEGABYTE))
                with file.open("rb") as stream:
                    while size := stream.readinto(buffer):
                        digest.update(buffer[:size])
                        advance(1)
                self._current[signatures[file]] = digest.hexdigest()
        return {file: self._current[signature] for file, signature in signatures.items()}

    def save(self) -> None:
        if self._current and self._current != self._saved:
            write_record(self._path, KnownHashes(by_signature=self._current))
            self._saved = self._current


def _signature(file: Path) -> str:
    """Holds no folder, so it survives moving the root."""
    return f"{file.name} {signature(file.stat())}"
