"""Where a dataset's raw files are, and the store's record of what was last ingested from there.

An origin is a synthetic graph, a URL, or a path, which is relative to the root when under it.
"""

from pathlib import Path
from typing import Any

from pydantic import BaseModel

from hopmill.errors import InputError
from hopmill.layout import (
    DESCRIPTION_NAMES,
    SYNTHETIC_PREFIX,
    DatasetFolder,
    dataset_name,
    is_url,
    user_path,
)
from hopmill.settings import check_known
from pipeline.catalog import KNOWN_DATASETS
from pipeline.engine.records import read_record
from pipeline.sources import find_source, remote
from pipeline.sources.base import GraphShape, Source
from pipeline.sources.folders import open_path
from pipeline.sources.synthetic import SyntheticSource

RECORD_NAME = "dataset.json"


class EarlierData(BaseModel):
    contents: dict[str, str]
    outputs: dict[str, str]


class DatasetRecord(BaseModel):
    """What was last ingested under a name."""

    origin: str
    settings_name: str  # Its entry under `datasets` in stages.yaml.
    settings: dict[str, Any]  # Those that came with the data.
    library_bytes: int
    contents: dict[str, str]
    shape: GraphShape
    outputs: dict[str, str]  # Ingest's fingerprints, which are the same for any layout.
    # Stores of version 0.1 lack the rest.
    files: dict[str, dict[str, str]] | None = None  # As `Source.files`, with hashes.
    has_description: bool | None = None
    # The data that the bundles are from, until a run on the newer data has succeeded.
    earlier: EarlierData | None = None


def read_dataset_record(folder: DatasetFolder) -> DatasetRecord | None:
    return read_record(folder.store / RECORD_NAME, DatasetRecord)


def find_origin(argument: str, folder: DatasetFolder, known: str | None) -> str:
    """For a value of --dataset. `known` is the origin that the folder's store was made from."""
    if not is_path(argument):
        return argument.rstrip("/")
    root, name, path = folder.path.parent, dataset_name(argument), user_path(argument)
    under_root = root / name
    is_elsewhere = path.exists() and path.resolve() != under_root.resolve()
    # A folder that merely has the name of a dataset under the root does not hide it.
    if is_elsewhere and (argument != name or not under_root.exists() or _holds_data(path)):
        return _origin_of(path, root)
    if known == _origin_of(path, root):  # Even if that path has gone.
        return known
    if argument != name and not path.exists():
        raise InputError(f"{argument} does not exist.")
    if holder := next(filter(_holds_data, (under_root, folder.path)), None):
        return _origin_of(holder, root)
    if record := read_dataset_record(DatasetFolder(under_root)):
        return record.origin
    if not under_root.exists():
        names = [store.parent.name for store in root.glob("*/store")]
        check_known(name, sorted({*KNOWN_DATASETS, *names}), "dataset or path")
    return _origin_of(under_root, root)


def open_origin(origin: str, root: Path) -> Source | None:
    if origin.startswith(SYNTHETIC_PREFIX):
        return SyntheticSource(origin)
    return find_source(remote.open_url(origin) if is_url(origin) else open_path(root / origin))


def is_path(origin: str) -> bool:
    return not (origin.startswith(SYNTHETIC_PREFIX) or is_url(origin))


def _origin_of(path: Path, root: Path) -> str:
    if path.name in DESCRIPTION_NAMES:  # It and its folder are one dataset.
        path = path.parent
    # The dataset's own folder may be a link to another disk, and is under the root even so.
    for inner, outer in ((path.absolute(), root.absolute()), (path.resolve(), root.resolve())):
        if inner.is_relative_to(outer) and ".." not in inner.relative_to(outer).parts:
            return inner.relative_to(outer).as_posix()
    return str(path.resolve())


def _holds_data(path: Path) -> bool:
    return find_source(open_path(path)) is not None
