"""The bundle format: a manifest and plain .npy files."""

import copy
import json
import math
import mmap
import os
from collections.abc import Callable, Collection, Iterator
from enum import IntEnum
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel
from zlib_ng import zlib_ng

from hopmill import half
from hopmill.columns import (
    ENCODE,
    MISSING_FEATURES,
    Column,
    KnownNodes,
    Numbering,
    Preparation,
    Vocabulary,
    is_random,
    type_mask,
    unrecorded_columns,
)
from hopmill.errors import InputError
from hopmill.progress import progress
from hopmill.sizes import MEGABYTE
from hopmill.wording import row_noun

FORMAT_VERSION = 1
MANIFEST_NAME = "manifest.json"
IDS_NAME = "ids.parquet"
TRAINING_PREFIX = "train_"  # Of an inductive subgraphs bundle's second set of files.
NO_LABEL = -1
NO_FOLD = -1  # Of a row whose label hops hold every training label.
FEATURE_BATCH_VALUES = 1 << 20

TaskKind = Literal["binary", "multiclass", "multilabel", "regression"]


class Split(IntEnum):
    NONE = 0
    TRAIN = 1
    VALID = 2
    TEST = 3


class FileRecord(BaseModel, frozen=True):
    shape: tuple[int, ...]
    dtype: str
    size_bytes: int
    crc32: int  # Of the whole file, as zlib.crc32 computes it.


class Manifest(BaseModel, frozen=True):
    format_version: int = FORMAT_VERSION
    kind: Literal["hops", "subgraphs"]
    fingerprint: str
    task: TaskKind
    classes: list[int] | list[str]
    feature_names: list[str]
    binary_features: bool  # Every input feature is 0 or 1.
    num_nodes: int
    settings: dict[str, Any]
    files: dict[str, FileRecord]
    hops_fingerprint: str | None = None  # Bundles that share it have the same hop_l files.
    label_hops_fingerprint: str | None = None  # The same, for the label hops.
    given_settings: list[str] = []  # Those that --like, --config or --set changed.
    known_dataset: str | None = None  # Such as ogbn-products, whatever its folder is named.
    # Hopmill 0.1 recorded neither: what was fitted, and which features had a missing value.
    columns: list[Column] | None = None
    filled_features: list[str] | None = None
    node_types: list[str] = []  # If the graph names them. The rows are of the first.
    weights: dict[str, str] = {}  # The column of each relation that has them.
    own_tables: bool = False  # It was made from a user's own tables, and not from a Zarr group.
    numbering: Numbering | None = None  # Of own tables.
    is_timed: bool = False  # A row is a node at a time, and ids.parquet has the column `time`.

    @property
    def fingerprints(self) -> list[str]:
        every = (self.fingerprint, self.hops_fingerprint, self.label_hops_fingerprint)
        return list(filter(None, every))

    @property
    def checksums(self) -> dict[str, int]:
        return {name: record.crc32 for name, record in self.files.items()}

    @property
    def is_regression(self) -> bool:
        return self.task == "regression"

    @property
    def row_noun(self) -> str:
        return row_noun(self.is_timed)

    @property
    def masks(self) -> set[str]:
        """The features that mark which nodes have some other column."""
        return {column.mask for column in self.columns or () if column.mask is not None}

    @property
    def vocabularies(self) -> list[tuple[Vocabulary, list[str]]]:
        """Each with the names of its features."""
        return [
            (column.vocabulary, self.feature_names[stop - len(column.vocabulary.names) : stop])
            for stop, column in enumerate(self.columns or (), start=1)
            if column.vocabulary is not None
        ]

    @property
    def own_features(self) -> list[int]:
        """The places of those that say something of a row's node with no help from the edges."""
        types, columns = [*map(type_mask, self.node_types or [""])], self.preparation().columns
        # A timed row's column has a mask that decays, which stands for its type's.
        of_others = {
            *types[1:],
            *(c.name for c in columns if c.history and c.history.of in types[1:]),
        }
        own = {
            column.name
            for column in columns
            if not (column.of_edges or column.history or is_random(column.name))
            and column.mask not in of_others
            and column.name not in types
        }
        return [place for place, name in enumerate(self.feature_names) if name in own]

    @property
    def features_file(self) -> str:
        return "hop_0.npy" if self.kind == "hops" else "features.npy"

    @property
    def lacks_its_fills(self) -> bool:
        """Whether missing values were filled with means that it does not record."""
        return self.columns is None and self.settings.get(MISSING_FEATURES) == "mean"

    def preparation(self) -> Preparation:
        """It has no fills if the manifest `lacks_its_fills`. `Bundle.preparation` finds them."""
        columns, settings = self.columns, {ENCODE: False} | self.settings
        if columns is None:
            columns = unrecorded_columns(self.feature_names, settings)
        return Preparation(
            kind=self.kind,
            settings=settings,
            columns=columns,
            node_types=self.node_types,
            weights=self.weights,
            label_hops=self.label_hops if self.kind == "hops" else None,
            known_nodes=self.known_nodes,
        )

    @property
    def known_nodes_files(self) -> list[str]:
        return [IDS_NAME, "split.npy", "labels.npy", *["label_fold.npy"] * bool(self.label_hops)]

    @property
    def known_nodes(self) -> KnownNodes | None:
        """None if the nodes have no ids but their rows' numbers, or if the rows are timed."""
        has_numbers = self.numbering is not None and self.numbering.kind == "rows"
        if IDS_NAME not in self.files or has_numbers or self.is_timed:
            return None
        return KnownNodes(
            fingerprint="".join(f"{self.files[n].crc32:08x}" for n in self.known_nodes_files),
            rows=self.files[IDS_NAME].shape[0],
            graph_nodes=self.num_nodes,
            task=self.task,
            classes=self.classes,
            folds=self.settings["neighbor2seq.label_folds"] if self.label_hops else 0,
            numbering=self.numbering,
        )

    @property
    def hops(self) -> int:
        return self._last("hop")

    @property
    def label_hops(self) -> int:
        return self._last("label_hop")

    def _last(self, kind: str) -> int:
        return next(hop for hop in count() if f"{kind}_{hop + 1}.npy" not in self.files)

    def sealed(self) -> str:
        """As JSON, with a checksum of the rest."""
        content = self.model_dump(mode="json")
        return json.dumps(content | {"crc32": _content_crc32(content)}, indent=2)


def _content_crc32(content: dict[str, Any]) -> int:
    return zlib_ng.crc32(json.dumps(content, sort_keys=True, separators=(",", ":")).encode())


class BundleError(InputError):
    def __init__(self, path: Path, problem: str) -> None:
        super().__init__(
            f"{path} {problem}. Copy the bundle again or, where it was made, run "
            "`pipeline verify` and then the `pipeline run` that made it."
        )


class NewerBundleError(InputError):
    pass


class Mapped(NamedTuple):
    values: NDArray[Any]
    memory: mmap.mmap  # The whole file, with its header.

    def read_ahead(self, start_row: int, stop_row: int) -> None:
        """Have the system fetch these rows in one request, without waiting for it."""
        header_bytes, row_bytes = len(self.memory) - self.values.nbytes, self.values.strides[0]
        start, stop = (header_bytes + row * row_bytes for row in (start_row, stop_row))
        start -= start % mmap.PAGESIZE
        self.memory.madvise(mmap.MADV_WILLNEED, start, stop - start)


class _OpenFiles(dict[str, BinaryIO]):
    """Closed when the last view of their bundle has gone."""

    def __del__(self) -> None:
        for file in self.values():
            file.close()


class Bundle:
    """A bundle whose files all exist, at their full sizes.

    They are opened once. So what is checked is what is read, even if the pipeline then puts another
    bundle in its place.
    """

    def __init__(self, path: Path) -> None:
        self.path, self._prefix = path, ""
        self._labels: NDArray[Any] | None = None  # In place of the stored ones.
        self._files = _OpenFiles()
        self.manifest = read_manifest(path / MANIFEST_NAME)
        for name, record in self.manifest.files.items():
            if not (path / name).is_file():
                raise BundleError(path / name, "is missing")
            self._files[name] = (path / name).open("rb")
            if (size_bytes := os.fstat(self._files[name].fileno()).st_size) != record.size_bytes:
                raise BundleError(
                    path / name, f"has {size_bytes:,} bytes and should have {record.size_bytes:,}"
                )

    @property
    def num_rows(self) -> int:
        return len(self.array("split"))

    def verify(self, names: Collection[str] = ()) -> None:
        """Read these files, or else every one, and compare the checksums with the manifest's."""
        records = {name: self.manifest.files[name] for name in names or self.manifest.files}
        megabytes = sum(record.size_bytes // MEGABYTE for record in records.values())
        with progress("checking the bundle", megabytes, "MB") as advance:
            for name, record in records.items():
                if _crc32(self._files[name], 0, record.size_bytes) != record.crc32:
                    raise BundleError(self.path / name, "is damaged: its checksum has changed")
                advance(record.size_bytes // MEGABYTE)

    def file(self, name: str) -> BinaryIO:
        return self._files[name]

    def array(self, name: str) -> NDArray[Any]:
        """Map `<name>.npy`, read-only."""
        if name == "labels" and self._labels is not None:
            return self._labels
        return self.mapped(name).values

    def mapped(self, name: str) -> Mapped:
        record = self.manifest.files[file := f"{self._prefix}{name}.npy"]
        mapped = mmap.mmap(self._files[file].fileno(), 0, access=mmap.ACCESS_READ)
        header_bytes = record.size_bytes - math.prod(record.shape) * np.dtype(record.dtype).itemsize
        values = np.frombuffer(mapped, record.dtype, offset=header_bytes).reshape(record.shape)
        return Mapped(values, mapped)

    def hop_reader(self, name: str) -> Callable[[NDArray[np.int64]], NDArray[np.float32]]:
        """A function from rows to their values in a hop's file, however those are stored."""
        values = self.array(name)
        if values.dtype == np.float32:
            return lambda rows: values[rows]
        by_row = self.array(f"{name}_exponent")
        by_column = self.array("column_exponent") if name.startswith("hop") else None
        return lambda rows: half.decode(values[rows], by_row[rows], by_column)

    def preparation(self) -> Preparation:
        preparation = self.manifest.preparation()
        if not self.manifest.lacks_its_fills:
            return preparation
        # Filling a column with its mean leaves that mean as it was, so the rows still tell it.
        self.verify()
        is_train = self.array("split") == Split.TRAIN
        rows = np.flatnonzero(is_train | ~is_train.any())
        totals = np.zeros(len(self.manifest.feature_names))
        for batch in self.feature_batches(rows):
            totals += batch.sum(axis=0, dtype=np.float64)
        origin = {"mean_of_bundle": self.manifest.fingerprint}
        columns = [
            column.model_copy(update={"fill": mean, "mean": mean, **origin})
            for column, mean in zip(
                preparation.columns, (totals / len(rows)).tolist(), strict=False
            )
        ]
        return preparation.model_copy(update={"columns": columns})

    def feature_batches(self, rows: NDArray[np.int64]) -> Iterator[NDArray[np.float32]]:
        """These rows' features before any hop, a few rows at a time."""
        read = self.hop_reader(self.manifest.features_file.removesuffix(".npy"))
        if self.manifest.kind == "subgraphs":
            rows = self.array("node_index")[rows]
        size = max(FEATURE_BATCH_VALUES // len(self.manifest.feature_names), 1)
        return (read(rows[first : first + size]) for first in range(0, len(rows), size))

    def for_training(self) -> "Bundle":
        """The training nodes' own graph and rows, if it has them apart. Otherwise itself."""
        if f"{TRAINING_PREFIX}labels.npy" not in self.manifest.files:
            return self
        view = copy.copy(self)
        view._prefix = TRAINING_PREFIX
        return view

    def with_labels(self, labels: NDArray[Any], **manifest_changes: Any) -> "Bundle":
        """A view of the same files with other labels."""
        view = copy.copy(self)
        view.manifest, view._labels = self.manifest.model_copy(update=manifest_changes), labels
        return view

    def labelled_rows(self, split: Split) -> NDArray[np.int64]:
        return np.flatnonzero((self.array("split") == split) & has_label(self.array("labels")))


def has_label(labels: NDArray[Any]) -> NDArray[np.bool_]:
    """For each row. Classes are stored as integers, and a regression's labels as floats."""
    # An unlabelled row of a multi-label task has NO_LABEL in every column.
    first = labels if labels.ndim == 1 else labels[:, 0]
    return np.asarray(~np.isnan(first) if first.dtype.kind == "f" else first != NO_LABEL)


def file_crc32(path: Path, start: int, stop: int) -> int:
    with path.open("rb") as file:
        return _crc32(file, start, stop)


def _crc32(file: BinaryIO, start: int, stop: int) -> int:
    crc32 = 0
    file.seek(start)
    while block := file.read(min(stop - file.tell(), 1 << 19)):
        crc32 = zlib_ng.crc32(block, crc32)
    return crc32


def read_manifest(path: Path) -> Manifest:
    if not path.is_file():
        raise InputError(f"{path.parent} is not a bundle: it has no {MANIFEST_NAME}.")
    try:
        content = json.loads(path.read_bytes())
        checksum = content.pop("crc32", None)
        is_intact = checksum == _content_crc32(content)
        # If it would be intact with the version that we know, that digit is what is damaged.
        is_ours = checksum == _content_crc32(content | {"format_version": FORMAT_VERSION})
        if content["format_version"] > FORMAT_VERSION and not is_ours:
            raise NewerBundleError(
                f"{path} has format version {content['format_version']}, and this Hopmill reads "
                f"up to version {FORMAT_VERSION}. Upgrade Hopmill."
            )
        if not is_intact:
            raise BundleError(path, "is damaged: its checksum has changed")
        return Manifest.model_validate(content)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise BundleError(path, "is damaged: it is not a valid manifest") from error
