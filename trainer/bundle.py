"""The bundle format: a manifest and plain .npy files. Importable without torch."""

import json
from enum import IntEnum
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict
from zlib_ng import zlib_ng

from hopmill.errors import InputError
from hopmill.progress import progress

FORMAT_VERSION = 1
MANIFEST_NAME = "manifest.json"
NO_LABEL = -1

Task = Literal["binary", "multiclass", "multilabel"]


class Split(IntEnum):
    NONE = 0
    TRAIN = 1
    VALID = 2
    TEST = 3


class FileRecord(BaseModel):
    model_config = ConfigDict(frozen=True)

    shape: tuple[int, ...]
    dtype: str
    size_bytes: int
    crc32: int  # Of the whole file, as zlib.crc32 computes it.


class Manifest(BaseModel):
    model_config = ConfigDict(frozen=True)

    format_version: int = FORMAT_VERSION
    kind: Literal["hops", "subgraphs"]
    fingerprint: str
    task: Task
    classes: list[int] | list[str]
    feature_names: list[str]
    binary_features: bool  # Every input feature is 0 or 1.
    num_nodes: int
    settings: dict[str, Any]
    files: dict[str, FileRecord]


class BundleError(InputError):
    def __init__(self, path: Path, problem: str) -> None:
        super().__init__(
            f"{path} {problem}. Copy the bundle again, or delete its folder and repeat "
            "the `pipeline run` that made it."
        )


class Bundle:
    """A bundle whose files all exist, at their full sizes."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest = _read_manifest(path / MANIFEST_NAME)
        for name, record in self.manifest.files.items():
            if not (path / name).is_file():
                raise BundleError(path / name, "is missing")
            size_bytes = (path / name).stat().st_size
            if size_bytes != record.size_bytes:
                raise BundleError(
                    path / name, f"has {size_bytes:,} bytes and should have {record.size_bytes:,}"
                )

    def verify(self) -> None:
        """Read every file once and compare its checksum with the manifest's."""
        with progress("checking the bundle", len(self.manifest.files), "files") as advance:
            for name, record in self.manifest.files.items():
                if file_crc32(self.path / name, 0, record.size_bytes) != record.crc32:
                    raise BundleError(self.path / name, "is damaged: its checksum has changed")
                advance(1)

    def array(self, name: str) -> NDArray[Any]:
        """Map `<name>.npy`, read-only."""
        return np.asarray(np.load(self.path / f"{name}.npy", mmap_mode="r", allow_pickle=False))

    def labelled_rows(self, split: Split) -> NDArray[np.int64]:
        labels = self.array("labels")
        # An unlabelled row of a multi-label task has NO_LABEL in every column.
        first_column = labels if labels.ndim == 1 else labels[:, 0]
        return np.flatnonzero((self.array("split") == split) & (first_column != NO_LABEL))


def file_crc32(path: Path, start: int, stop: int) -> int:
    crc32 = 0
    with path.open("rb") as file:
        file.seek(start)
        while block := file.read(min(stop - file.tell(), 1 << 19)):
            crc32 = zlib_ng.crc32(block, crc32)
    return crc32


def _read_manifest(path: Path) -> Manifest:
    if not path.is_file():
        raise InputError(f"{path.parent} is not a bundle: it has no {MANIFEST_NAME}.")
    try:
        content = json.loads(path.read_bytes())
        if content["format_version"] > FORMAT_VERSION:
            raise InputError(
                f"{path} has format version {content['format_version']}, and this Hopmill reads "
                f"up to version {FORMAT_VERSION}. Upgrade Hopmill."
            )
        return Manifest.model_validate(content)
    except (ValueError, KeyError, TypeError) as error:
        raise BundleError(path, "is damaged: it is not a valid manifest") from error
