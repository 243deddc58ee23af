"""A build: one stage's Zarr group for one fingerprint, with the receipts of its finished units."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from hopmill.files import TEMPORARY_SUFFIX, replacing, write_json
from pipeline.engine.arrays import ArrayLayout, ChunkRecord, StoredArray
from pipeline.engine.records import fingerprint, read_record, write_record

RECORD_NAME = "build.json"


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
    finished: bool = False
    outcome: Outcome | None = None  # Stays while a finished build is being repaired.
    units_total: int = 0
    arrays: dict[str, ArrayLayout] = {}
    freed: list[str] = []


def write_receipt(folder: Path, receipt: Receipt) -> None:
    write_record(folder / f"{receipt.unit}.json", receipt)


class Build:
    def __init__(self, path: Path, record: BuildRecord) -> None:
        self.path = path
        self.record = record
        self.fresh_units: set[str] = set()  # Those that this process has run.
        self.planned_units = 0  # In the phases that the stage has yielded so far.
        self._chunks: dict[str, ChunkRecord] = {}

    @classmethod
    def create(cls, path: Path, identity: Identity) -> "Build":
        write_json(path / "zarr.json", {"zarr_format": 3, "node_type": "group"})
        build = cls(path, BuildRecord(identity=identity))
        build._save()
        return build

    @classmethod
    def open(cls, path: Path) -> "Build | None":
        record = read_record(path / RECORD_NAME, BuildRecord)
        return None if record is None else cls(path, record)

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
            if not (metadata := self.path / name / "zarr.json").exists():
                with replacing(metadata) as file:
                    file.write(layout.zarr_metadata())
        self._update(arrays=self.record.arrays | layouts)

    def array(self, name: str) -> StoredArray:
        _ = self.receipts  # Fills in the chunk records.
        return StoredArray(self.path / name, self.record.arrays[name], self._chunks)

    def expect_units(self, units_total: int) -> None:
        self._update(units_total=units_total)

    def finish(self, outcome: Outcome) -> None:
        self._update(finished=True, outcome=outcome, units_total=len(self.receipts))

    def reopen(self) -> None:
        """Prepare for more work, and sweep up what a killed run left half written."""
        self._update(finished=False)
        self.planned_units = 0
        for path in self.path.rglob(f".*{TEMPORARY_SUFFIX}"):
            path.unlink()

    def revoke(self, units: Iterable[str]) -> None:
        for unit in list(units):
            (self.receipts_path / f"{unit}.json").unlink(missing_ok=True)
            self.receipts.pop(unit, None)

    def revoke_writers(self, chunks: Sequence[Path]) -> None:
        """Have the units that wrote these chunks run again."""
        keys = {chunk.relative_to(self.path).as_posix() for chunk in chunks}
        # An array is freed whole, so it comes back whole.
        unfreed = {chunk.parent.name for chunk in chunks} & set(self.record.freed)
        self._update(finished=False)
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
        files = [
            file
            for name in names
            for file in StoredArray(self.path / name, self.record.arrays[name], {}).chunk_files()
        ]
        if sum(file.stat().st_size for file in files) > keep_bytes:
            self._update(freed=sorted({*self.record.freed, *names}))
            for file in files:
                file.unlink()

    def _update(self, **changes: Any) -> None:
        if (updated := self.record.model_copy(update=changes)) != self.record:
            self.record = updated
            self._save()

    def _save(self) -> None:
        write_record(self.path / RECORD_NAME, self.record)
