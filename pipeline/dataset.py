"""From a value of --dataset to a folder under the root and the source that fills it."""

import shlex
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from hopmill.errors import InputError
from hopmill.layout import (
    DESCRIPTION_NAMES,
    SYNTHETIC_PREFIX,
    DatasetFolder,
    check_name,
    dataset_name,
    is_url,
    mark_outdated,
    user_path,
)
from hopmill.settings import check_known
from pipeline.catalog import KNOWN_DATASETS
from pipeline.engine.records import fingerprint, read_record, write_record
from pipeline.raw_hashes import RawHashes
from pipeline.sources import find_source, remote
from pipeline.sources.base import GraphShape, Source
from pipeline.sources.folders import open_path
from pipeline.sources.synthetic import SyntheticSource

RECORD_NAME = "dataset.json"
HASHES_NAME = "raw-hashes.json"
OWN_DATA = "own-data"  # Its entry in stages.yaml.


class DatasetRecord(BaseModel):
    """What was last ingested under a name."""

    origin: str  # A synthetic graph, a URL, or a path: relative to the root when under it.
    settings_name: str
    settings: dict[str, Any]  # Those that came with the data.
    library_bytes: int
    contents: dict[str, str]
    shape: GraphShape
    outputs: dict[str, str]  # Ingest's fingerprints, which are the same for any layout.


def read_dataset_record(folder: DatasetFolder) -> DatasetRecord | None:
    return read_record(folder.store / RECORD_NAME, DatasetRecord)


class Dataset:
    def __init__(self, argument: str, root: Path, name: str | None) -> None:
        own_name = dataset_name(argument)
        self._root = root
        self.folder = DatasetFolder(root / check_name(name or own_name, "--name"))
        self._record = read_dataset_record(self.folder)
        self.hashes = RawHashes(self.folder.store / HASHES_NAME)
        self.settings_name = own_name
        self._origin = self._find_origin(argument, own_name)
        if self._record and self._record.origin == self._origin:
            self.settings_name = self._record.settings_name
        # OGB's loader names its folders with an underscore.
        names = (known.replace("_", "-") for known in (own_name, self.folder.name))
        self._found = self._open(self._origin)
        self.source = self._found if self._found and not self._found.missing else None
        self.is_remote = is_url(self._origin)
        known = self._found or self._record
        self.settings: Mapping[str, Any] = known.settings if known else {}
        self.library_bytes = known.library_bytes if known else 0
        if self._found and self.is_remote:
            self.library_bytes += remote.LIBRARY_BYTES
        if self._found.is_own if self._found else self.settings_name == OWN_DATA:
            self.settings_name = OWN_DATA  # Even in a folder that has a published dataset's name.
        else:
            fallback = own_name if self.settings_name == OWN_DATA else self.settings_name
            self.settings_name = next(filter(KNOWN_DATASETS.get, names), fallback)

    @property
    def download_name(self) -> str | None:
        """The known dataset that this is, if it has never been here."""
        is_absent = self._found is None and self._record is None
        is_known = self._origin == self.settings_name and self._origin in KNOWN_DATASETS
        return self._origin if is_absent and is_known else None

    @property
    def has_catalog_shape(self) -> bool:
        is_slow = self.source is not None and self.source.is_slow_to_open
        return is_slow and self.settings_name in KNOWN_DATASETS

    @property
    def raw_files(self) -> list[Path]:
        contents = self._found.contents.values() if self._found else ()
        return [part for content in contents for part in content if isinstance(part, Path)]

    @property
    def origin(self) -> str:
        """A value of --dataset that finds it from any folder."""
        is_path = not (self._origin.startswith(SYNTHETIC_PREFIX) or self.is_remote)
        return str(self._root.absolute() / self._origin) if is_path else self._origin

    @cached_property
    def shape(self) -> GraphShape:
        """The graph's counts. Opening an archive can take a pass over it, so known ones serve."""
        if self._record is not None and self._record.contents == self.contents:
            return self._record.shape
        if self._found is not None and not self.has_catalog_shape:
            return self.require_source().shape
        if self.settings_name not in KNOWN_DATASETS:
            raise self._absent()
        counts = KNOWN_DATASETS[self.settings_name].counts
        label_columns = counts.classes if counts.is_multilabel else 1
        return GraphShape(
            counts.nodes, counts.edges, counts.features, counts.targets, label_columns
        )

    @cached_property
    def contents(self) -> dict[str, str]:
        """A fingerprint of each raw file. Once they are removed, those they had."""
        record, contents = self._record, self._hash(self._found) if self._found else {}
        is_same_place = record is not None and (
            record.origin == self._origin
            or Path(record.origin).parts[:1] == Path(self._origin).parts[:1] == (self.folder.name,)
        )
        if self.source is None:
            if record and is_same_place and contents.items() <= record.contents.items():
                return record.contents
            raise self._absent()
        if record and not is_same_place and record.contents != contents:
            raise InputError(
                f"{self.folder.path} holds a dataset from {self._show(record.origin)}, and "
                f"{self._show(self._origin)} has other content. Give it a name of its own with "
                "--name."
            )
        return contents

    def require_source(self) -> Source:
        if self.source is None:
            raise self._absent()
        return self.source

    def remember(self, shape: GraphShape, outputs: dict[str, str]) -> None:
        old = self._record
        if old and old.contents != self.contents and old.outputs != outputs:
            # The data has changed, so even the bundles that this run leaves alone are out of date.
            for bundle in self.folder.bundles.glob("[!.]*"):
                mark_outdated(bundle)
        self._record = DatasetRecord(
            origin=self._origin,
            settings_name=self.settings_name,
            settings=dict(self.settings),
            library_bytes=self.library_bytes,
            contents=self.contents,
            shape=shape,
            outputs=outputs,
        )
        if self._record != old:
            write_record(self.folder.store / RECORD_NAME, self._record)

    def _hash(self, source: Source) -> dict[str, str]:
        hashes = self.hashes.of(self.raw_files)
        return {
            name: fingerprint(
                [hashes[part] if isinstance(part, Path) else part for part in content]
            )
            for name, content in source.contents.items()
        }

    def _find_origin(self, argument: str, own_name: str) -> str:
        if argument.startswith(SYNTHETIC_PREFIX) or is_url(argument):
            return argument.rstrip("/")
        path, under_root = user_path(argument), self._root / own_name
        is_elsewhere = path.exists() and path.resolve() != under_root.resolve()
        # A folder that merely has the name of a dataset under the root does not hide it.
        if is_elsewhere and (argument != own_name or not under_root.exists() or _holds_data(path)):
            return self._origin_of(path)
        if argument != own_name and not path.exists():
            # A path that is gone is fine if it is the one that was ingested.
            if self._record is None or self._record.origin != self._origin_of(path):
                raise InputError(f"{argument} does not exist.")
            return self._record.origin
        if self._record and self._record.origin == self._origin_of(path):
            return self._record.origin

        for folder in (under_root, self.folder.path):
            if _holds_data(folder):
                return self._origin_of(folder)
        record = read_dataset_record(DatasetFolder(under_root))
        if record is not None:
            self.settings_name = record.settings_name
            return record.origin
        if not under_root.exists():
            names = [store.parent.name for store in self._root.glob("*/store")]
            check_known(own_name, sorted({*KNOWN_DATASETS, *names}), "dataset or path")
        return self._origin_of(under_root)

    def _origin_of(self, path: Path) -> str:
        if path.name in DESCRIPTION_NAMES:  # It and its folder are one dataset.
            path = path.parent
        # The dataset's own folder may be a link to another disk, and is under the root even so.
        for candidate, root in (
            (path.absolute(), self._root.absolute()),
            (path.resolve(), self._root.resolve()),
        ):
            if candidate.is_relative_to(root) and ".." not in candidate.relative_to(root).parts:
                return candidate.relative_to(root).as_posix()
        return str(path.resolve())

    def _open(self, origin: str) -> Source | None:
        if origin.startswith(SYNTHETIC_PREFIX):
            return SyntheticSource(origin)
        location = remote.open_url(origin) if is_url(origin) else open_path(self._root / origin)
        return find_source(location)

    def _show(self, origin: str) -> str:
        is_path = not (origin.startswith(SYNTHETIC_PREFIX) or is_url(origin))
        return str(self._root / origin) if is_path else origin

    def _absent(self) -> InputError:
        if self._found is not None:
            return InputError(f"{self._found.missing}. Restore it, then repeat the command.")
        location = self._root / self._origin
        is_own_folder = location.parent == self._root
        where = DatasetFolder(location).raw if is_own_folder else self._show(self._origin)
        if self._record is not None and self._record.origin == self._origin:
            message = f"This needs the raw files again, and they are no longer in {where}."
        else:
            message = (
                f"{where} holds no dataset. Hopmill looks for tables named nodes.* and edges.*, "
                "a dataset.yaml that names others, a Zarr group, or the layout of OGB, GraphSAINT, "
                "DGL or Planetoid."
            )
        if is_own_folder and self._origin in KNOWN_DATASETS:
            root = shlex.quote(str(self._root))
            message += f" To fetch them:\n  pipeline download {self._origin} --root {root}"
        return InputError(message)


def _holds_data(path: Path) -> bool:
    return find_source(open_path(path)) is not None
