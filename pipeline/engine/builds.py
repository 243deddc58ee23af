"""A build: one stage's Zarr group for one fingerprint, with the receipts of its finished units."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from pydantic import AliasChoices, BaseModel, Field, field_validator

from hopmill.errors import HopmillError
from hopmill.files import TEMPORARY_SUFFIX, allocated_bytes, flush_path, write_text
from pipeline.engine.arrays import ArrayLayout, ChunkRecord, StoredArray
from pipeline.engine.records import fingerprint, read_record, write_record

RECORD_NAME = "build.json"
METADATA_NAME = "zarr.json"
GROUP_METADATA = '{"zarr_format": 3, "node_type": "group"}'


class Identity(BaseModel, frozen=True):
    """All that decides a build's content. The budget and the paths are no part of it."""

    stage: str  # The build's name.
    format_version: int
    settings: dict[str, Any]
    inputs: dict[str, str]  # The fingerprint of each raw file or output that it reads.

    @property
    def fingerprint(self) -> str:
        return fingerprint(self.model_dump(mode="json"))


def input_name(output: str) -> str:
    """How an identity, and so a message, names another build's output."""
    return f"the {output}"


class Outcome(BaseModel, frozen=True):
    """A finished stage's result as it is saved."""

    outputs: dict[str, str]  # The fingerprint of each thing that it made.
    facts: dict[str, Any]  # The fields of its `Result`.


class Receipt(BaseModel, frozen=True):
    """What a unit returns: the chunks that it wrote, and any JSON values that it found."""

    unit: str = ""  # The engine fills it in.
    chunks: dict[str, ChunkRecord] = {}
    found: dict[str, Any] = Field(
        default={}, validation_alias=AliasChoices("found", "result"), serialization_alias="result"
    )

    @field_validator("found")
    @classmethod
    def _without_numpy(cls, found: dict[str, Any]) -> dict[str, Any]:
        return {key: v.tolist() if hasattr(v, "tolist") else v for key, v in found.items()}


class BuildRecord(BaseModel):
    identity: Identity
    results: list[str] = []  # The arrays that are kept. Any other is scratch.
    finished: bool = False
    outcome: Outcome | None = None  # Stays while a finished build is being repaired.
    units_total: int = 0  # A forecast, until it is finished.
    units: list[str] = []  # As they were when it last finished, so that a lost receipt shows.
    arrays: dict[str, ArrayLayout] = {}
    dimensions: dict[str, list[str]] = {}  # Each array's names for them. Version 0.1 had none.
    freed: list[str] = []
    has_scratch_elsewhere: bool = False  # On a disk that is allowed to lose it.


class Build:
    """A build as a stage sees it, which cannot be changed on disk."""

    is_guess = False  # It exists only in a forecast.

    def __init__(self, path: Path, record: BuildRecord, scratch: Path | None = None) -> None:
        self.path, self.record = path, record
        self._scratch = scratch and scratch / f"{self.name}-{self.fingerprint}"
        self._chunks: dict[str, ChunkRecord] = {}

    @classmethod
    def open(cls, path: Path, scratch: Path | None = None) -> Self | None:
        record = read_record(path / RECORD_NAME, BuildRecord)
        return None if record is None else cls(path, record, scratch)

    @property
    def name(self) -> str:
        return self.record.identity.stage

    @property
    def fingerprint(self) -> str:
        return self.record.identity.fingerprint

    @property
    def outcome(self) -> Outcome:
        assert self.record.outcome is not None, "the stage has never finished"
        return self.record.outcome

    def is_made_from(self, parent: "Build") -> bool:
        """Parents are known by their outputs, so one that gives the same can replace another."""
        inputs, made = self.record.identity.inputs, parent.outcome.outputs
        read = [output for output in made if input_name(output) in inputs]
        return bool(read) and all(inputs[input_name(output)] == made[output] for output in read)

    def array(self, name: str) -> StoredArray:
        assert name in self.record.arrays, f"no phase of {self.name} has {name!r} under `writes`"
        new = self.new_array if name in self.record.results else self.new_scratch
        return new(name, self.record.arrays[name])

    def new_array(
        self, name: str, layout: ArrayLayout, expected_rows: float | None = None, row: str = ""
    ) -> StoredArray:
        """An array for a phase to write. It exists once a phase has listed it under `writes`.

        `expected_rows` is for a forecast, if the blocks will not be full. `row` says what a row is.
        """
        _ = self.receipts  # Fills in the chunks' records.
        return StoredArray(
            self.path / name,
            layout,
            self._chunks,
            expected_rows=layout.rows if expected_rows is None else round(expected_rows),
            dimensions=[row or f"{name}_row", f"{name}_column"][: 1 + len(layout.row_shape)],
        )

    def new_scratch(
        self, name: str, layout: ArrayLayout, expected_rows: float | None = None
    ) -> StoredArray:
        """As `new_array`, but it is freed once it has been used, and may go to --scratch."""
        array = self.new_array(name, layout, expected_rows)
        return replace(array, is_scratch=True, elsewhere=self._scratch and self._scratch / name)

    @property
    def scratch_arrays(self) -> list[StoredArray]:
        return [self.array(name) for name in self.record.arrays if name not in self.record.results]

    def disk_bytes(self) -> tuple[int, int]:
        """What it takes in the store, and on the scratch disk."""
        return allocated_bytes(self.path), allocated_bytes(self._scratch) if self._scratch else 0

    def receipt_path(self, unit: str) -> Path:
        return self.path / "receipts" / f"{unit}.json"

    def receipt_files(self) -> list[Path]:
        return list(self.path.glob("receipts/[!.]*.json"))

    @cached_property
    def receipts(self) -> dict[str, Receipt]:
        """The finished units, by name."""
        read = (read_record(path, Receipt) for path in self.receipt_files())
        receipts = {receipt.unit: receipt for receipt in read if receipt is not None}
        for receipt in receipts.values():
            self._chunks.update(receipt.chunks)
        return receipts

    def saved_receipts(self, units: Iterable[str]) -> list[Receipt]:
        """Those that are on disk now, whichever process wrote them."""
        read = (read_record(self.receipt_path(unit), Receipt) for unit in units)
        return [receipt for receipt in read if receipt is not None]

    def record_with(self, arrays: Sequence[StoredArray]) -> BuildRecord:
        """Its record, as it is to be once these arrays exist."""
        record, new = self.record, [each for each in arrays if each.name not in self.record.arrays]
        kept = {each.name for each in new if not each.is_scratch}
        changes = {
            "arrays": record.arrays | {each.name: each.layout for each in new},
            "dimensions": record.dimensions | {each.name: [*each.dimensions] for each in new},
            "results": [*record.results, *sorted(kept - {*record.results})],
        }
        return record.model_copy(update=changes)

    def note(self, receipts: Iterable[Receipt]) -> None:
        """Take in receipts that have just been made."""
        for receipt in receipts:
            self.receipts[receipt.unit] = receipt
            self._chunks.update(receipt.chunks)

    def found(self, unit: str) -> dict[str, Any]:
        return self.receipts[unit].found

    def all_found(self, key: str) -> list[Any]:
        """The value from each unit that reported one, in no particular order."""
        return [each.found[key] for each in self.receipts.values() if key in each.found]

    def total(self, key: str) -> Any:
        return sum(self.all_found(key))


class WritableBuild(Build):
    """A build as the runner, `verify` and `clean` have it."""

    @classmethod
    def create(cls, path: Path, identity: Identity, scratch: Path | None) -> Self:
        write_text(path / METADATA_NAME, GROUP_METADATA)
        record = BuildRecord(identity=identity)
        write_record(path / RECORD_NAME, record)
        return cls(path, record, scratch)

    def refresh(self) -> None:
        """Take in what other processes have done to it."""
        self.record = read_record(self.path / RECORD_NAME, BuildRecord) or self.record
        self.__dict__.pop("receipts", None)
        self._chunks.clear()

    def reopen(self, units_total: int) -> None:
        """Prepare for more work, and sweep up what a killed run left half written."""
        elsewhere = self.record.has_scratch_elsewhere or self._scratch is not None
        self._update(
            finished=False, units=[], units_total=units_total, has_scratch_elsewhere=elsewhere
        )
        self.sweep()

    def sweep(self) -> None:
        for folder in filter(None, (self.path, self._scratch)):
            for path in folder.rglob(f".*{TEMPORARY_SUFFIX}"):
                path.unlink(missing_ok=True)

    def declare(self, arrays: Sequence[StoredArray]) -> None:
        """Create the arrays that do not exist yet."""
        known = self.record.arrays
        if any(known.get(array.name, array.layout) != array.layout for array in arrays):
            raise HopmillError(
                f"{self.path} was begun by code that cut its arrays in another way. To start it "
                f"again, run `pipeline clean --stage {self.name}`."
            )
        for array in (array for array in arrays if array.name not in known):
            write_text(array.path / METADATA_NAME, array.layout.zarr_metadata(array.dimensions))
        self._update(**dict(self.record_with(arrays)))

    def save_receipts(self, receipts: Sequence[Receipt]) -> None:
        """Flush the units' chunks, and only then say that they are done."""
        keys = (key.partition("/") for receipt in receipts for key in receipt.chunks)
        files = [
            file for name, _, chunk in keys if (file := self.array(name).locate(chunk)).exists()
        ]
        for path in (*files, *{file.parent for file in files}):
            flush_path(path)
        for receipt in receipts:
            write_record(self.receipt_path(receipt.unit), receipt)

    def finish(self, outcome: Outcome) -> None:
        for name in self.record.arrays.keys() & self.record.results:
            layout = self.record.arrays[name]
            written = sum(key.startswith(f"{name}/") for key in self._chunks)
            assert written >= layout.blocks * layout.lanes, f"the receipts lack chunks of {name!r}"
        units = sorted(self.receipts)
        self._update(finished=True, outcome=outcome, units_total=len(units), units=units)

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

    def free(self, arrays: Sequence[StoredArray], keep_bytes: int = 0) -> None:
        """Delete these arrays' chunks, unless they fit in `keep_bytes` together.

        Receipts stay, so the units still count as done. A reader that needs the chunks after all
        has them rebuilt.
        """
        files = [file for array in arrays for file in array.chunk_files()]
        if not files or sum(file.stat().st_size for file in files) > keep_bytes:
            # The files go first, as on a full disk the record could not be written before.
            for file in files:
                file.unlink(missing_ok=True)
            self._update(freed=sorted({*self.record.freed, *(array.name for array in arrays)}))

    def _update(self, **changes: Any) -> None:
        if (updated := self.record.model_copy(update=changes)) != self.record:
            write_record(self.path / RECORD_NAME, updated)
            self.record = updated
