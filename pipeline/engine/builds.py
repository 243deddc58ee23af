"""A build: one stage's Zarr group for one fingerprint, with the receipts of its finished units."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import BaseModel

from hopmill.files import TEMPORARY_SUFFIX, allocated_bytes, flush_path, replacing, write_text
from pipeline.engine.arrays import ArrayLayout, ChunkRecord, StoredArray
from pipeline.engine.records import fingerprint, read_record, write_record

RECORD_NAME = "build.json"
METADATA_NAME = "zarr.json"
GROUP_METADATA = '{"zarr_format": 3, "node_type": "group"}'


class Identity(BaseModel, frozen=True):
    """All that decides a build's content. The budget and the paths are no part of it."""

    stage: str
    format_version: int
    settings: dict[str, Any]
    inputs: dict[str, str]

    @property
    def fingerprint(self) -> str:
        return fingerprint(self.model_dump(mode="json"))


class Outcome(BaseModel, frozen=True):
    """What a stage hands on: a fingerprint for each thing it made, and facts about them."""

    outputs: dict[str, str]
    facts: dict[str, Any]


class Receipt(BaseModel, frozen=True):
    unit: str
    chunks: dict[str, ChunkRecord] = {}
    result: dict[str, Any] = {}


class BuildRecord(BaseModel):
    identity: Identity
    results: list[str]  # The arrays that are kept. Any other is scratch.
    finished: bool = False
    outcome: Outcome | None = None  # Stays while a finished build is being repaired.
    units_total: int = 0
    units: list[str] = []  # As they were when it last finished, to tell a lost receipt by.
    arrays: dict[str, ArrayLayout] = {}
    freed: list[str] = []
    has_scratch_elsewhere: bool = False  # On a disk that is allowed to lose it.


class Build:
    is_replica: ClassVar[bool] = False

    def __init__(self, path: Path, record: BuildRecord, scratch: Path | None = None) -> None:
        self.path = path
        self.record = record
        self.fresh_units: set[str] = set()  # Those that this process has run.
        self.planned_units = 0  # In the phases that the stage has yielded so far.
        self._chunks: dict[str, ChunkRecord] = {}
        self._scratch = scratch and scratch / f"{record.identity.stage}-{self.fingerprint}"

    @classmethod
    def create(
        cls, path: Path, identity: Identity, results: Iterable[str], scratch: Path | None
    ) -> "Build":
        write_text(path / METADATA_NAME, GROUP_METADATA)
        build = cls(path, BuildRecord(identity=identity, results=list(results)), scratch)
        build._save(build.record)
        return build

    @classmethod
    def open(cls, path: Path, scratch: Path | None = None) -> Self | None:
        record = read_record(path / RECORD_NAME, BuildRecord)
        return None if record is None else cls(path, record, scratch)

    def refresh(self) -> None:
        """Take in what other processes have done to it."""
        self.record = read_record(self.path / RECORD_NAME, BuildRecord) or self.record
        self.__dict__.pop("receipts", None)
        self._chunks.clear()

    @property
    def fingerprint(self) -> str:
        return self.record.identity.fingerprint

    @property
    def outcome(self) -> Outcome:
        assert self.record.outcome is not None, "the stage has never finished"
        return self.record.outcome

    @property
    def receipts_path(self) -> Path:
        return self.path / "receipts"

    @cached_property
    def receipts(self) -> dict[str, Receipt]:
        """The finished units, by name."""
        found = (read_record(path, Receipt) for path in self.receipts_path.glob("[!.]*.json"))
        receipts = {receipt.unit: receipt for receipt in found if receipt is not None}
        for receipt in receipts.values():
            self._chunks.update(receipt.chunks)
        return receipts

    def save_receipts(self, receipts: Sequence[Receipt]) -> None:
        """Flush the units' chunks, and only then say that they are done."""
        keys = (key.partition("/") for receipt in receipts for key in receipt.chunks)
        files = [
            file for name, _, chunk in keys if (file := self._array(name).locate(chunk)).exists()
        ]
        for path in (*files, *{file.parent for file in files}):
            flush_path(path)
        for receipt in receipts:
            write_record(self.receipt_path(receipt.unit), receipt)

    def receipt_path(self, unit: str) -> Path:
        return self.receipts_path / f"{unit}.json"

    def note(self, receipt: Receipt) -> None:
        """Take in a receipt that a task has written."""
        self.receipts[receipt.unit] = receipt
        self.fresh_units.add(receipt.unit)
        self._chunks.update(receipt.chunks)

    def total(self, result: str) -> int:
        """The sum of one result over the units that report it."""
        return sum(receipt.result.get(result, 0) for receipt in self.receipts.values())

    def declare(self, layouts: dict[str, ArrayLayout]) -> None:
        """Create the arrays that do not exist yet."""
        for name, layout in layouts.items():
            if not (metadata := self.path / name / METADATA_NAME).exists():
                with replacing(metadata) as file:
                    file.write(layout.zarr_metadata())
        self._update(arrays=self.record.arrays | layouts)

    def array(self, name: str) -> StoredArray:
        _ = self.receipts  # Fills in the chunk records.
        return self._array(name)

    @property
    def scratch_arrays(self) -> list[str]:
        return [name for name in self.record.arrays if name not in self.record.results]

    def disk_bytes(self) -> tuple[int, int]:
        """What it takes in the store, and on the scratch disk."""
        return allocated_bytes(self.path), allocated_bytes(self._scratch) if self._scratch else 0

    def expect_units(self, units_total: int) -> None:
        self._update(units_total=units_total)

    def finish(self, outcome: Outcome) -> None:
        units = sorted(self.receipts)
        self._update(finished=True, outcome=outcome, units_total=len(units), units=units)

    def reopen(self) -> None:
        """Prepare for more work, and sweep up what a killed run left half written."""
        is_elsewhere = self.record.has_scratch_elsewhere or self._scratch is not None
        self._update(finished=False, units=[], has_scratch_elsewhere=is_elsewhere)
        self.planned_units = 0
        self.sweep()

    def sweep(self) -> None:
        for folder in filter(None, (self.path, self._scratch)):
            for path in folder.rglob(f".*{TEMPORARY_SUFFIX}"):
                path.unlink(missing_ok=True)

    def revoke(self, units: Iterable[str]) -> None:
        for unit in list(units):
            self.receipt_path(unit).unlink(missing_ok=True)
            self.receipts.pop(unit, None)

    def revoke_writers(self, chunks: Sequence[Path]) -> None:
        """Have the units that wrote these chunks run again."""
        keys = {chunk.relative_to(self.path).as_posix() for chunk in chunks}
        # An array is freed whole, so it comes back whole.
        unfreed = {chunk.parent.name for chunk in chunks} & set(self.record.freed)
        self._update(finished=False, units=[])
        self.revoke(
            unit
            for unit, receipt in self.receipts.items()
            if any(key in keys or key.partition("/")[0] in unfreed for key in receipt.chunks)
        )
        self._update(freed=sorted(set(self.record.freed) - unfreed))

    def free(self, names: Iterable[str], keep_bytes: int = 0) -> None:
        """Delete these arrays' chunks, unless they fit in `keep_bytes` together.

        Receipts stay, so the units still count as done. A reader that needs the chunks after all
        has them rebuilt.
        """
        names = list(names)
        files = [file for name in names for file in self._array(name).chunk_files()]
        if not files or sum(file.stat().st_size for file in files) > keep_bytes:
            # The files go first, as on a full disk the record could not be written before.
            for file in files:
                file.unlink(missing_ok=True)
            self._update(freed=sorted({*self.record.freed, *names}))

    def _array(self, name: str) -> StoredArray:
        is_scratch = self._scratch is not None and name not in self.record.results
        elsewhere = self._scratch / name if self._scratch and is_scratch else None
        return StoredArray(
            self.path / name, self.record.arrays[name], self._chunks, elsewhere=elsewhere
        )

    def _update(self, **changes: Any) -> None:
        if (updated := self.record.model_copy(update=changes)) != self.record:
            self._save(updated)
            self.record = updated

    def _save(self, record: BuildRecord) -> None:
        write_record(self.path / RECORD_NAME, record)
