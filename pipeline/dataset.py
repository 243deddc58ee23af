"""From a value of --dataset to a folder under the root and the source that fills it."""

import shlex
from functools import cached_property
from pathlib import Path

from pydantic import BaseModel

from hopmill.errors import InputError
from hopmill.layout import SYNTHETIC_PREFIX, DatasetFolder, check_name, dataset_name
from hopmill.settings import check_known
from pipeline.catalog import KNOWN_DATASETS
from pipeline.engine.records import fingerprint, read_record, write_record
from pipeline.raw_hashes import RawHashes
from pipeline.sources import find_source
from pipeline.sources.base import GraphShape, Source, raw_files
from pipeline.sources.synthetic import SyntheticSource


class DatasetRecord(BaseModel):
    """What was last ingested under a name."""

    origin: str  # A synthetic graph, or a path: relative to the root when it is under the root.
    settings_name: str
    contents: dict[str, str]
    shape: GraphShape


class Dataset:
    def __init__(self, argument: str, root: Path, name: str | None) -> None:
        own_name = dataset_name(argument)
        self._root = root
        self.folder = DatasetFolder(root / check_name(name or own_name, "--name"))
        self._record_path = self.folder.store / "dataset.json"
        self._record = read_record(self._record_path, DatasetRecord)
        self._hashes = RawHashes(self.folder.store / "raw-hashes.json")
        # OGB's loader names its folders with an underscore.
        is_known = own_name.replace("_", "-") in KNOWN_DATASETS
        self.settings_name = own_name.replace("_", "-") if is_known else own_name
        self._origin = self._find_origin(argument, own_name)
        self.source = self._open(self._origin)
        if self._record and self._record.origin == self._origin:
            self.settings_name = self._record.settings_name

    @cached_property
    def shape(self) -> GraphShape:
        """The graph's counts, from the raw files' headers if they are there."""
        if self.source is not None:
            return self.source.graph.shape
        if self._record is not None:
            return self._record.shape
        if self.settings_name not in KNOWN_DATASETS:
            raise self._absent()
        counts = KNOWN_DATASETS[self.settings_name].counts
        return GraphShape(counts.nodes, counts.edges, counts.features, counts.targets)

    @cached_property
    def contents(self) -> dict[str, str]:
        """A fingerprint of each raw file. Once they are removed, those they had."""
        if self.source is None:
            if self._record is None or self._record.origin != self._origin:
                raise self._absent()
            return self._record.contents
        hashes = self._hashes.of(raw_files(self.source))
        contents = {
            name: hashes[content] if isinstance(content, Path) else fingerprint(content)
            for name, content in self.source.contents.items()
        }
        record = self._record
        if record and record.origin != self._origin and record.contents != contents:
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

    def changed_file(self) -> Path | None:
        """A raw file that has been written to since it was hashed."""
        return self._hashes.first_changed(raw_files(self.require_source()))

    def remember(self, shape: GraphShape) -> None:
        record = DatasetRecord(
            origin=self._origin,
            settings_name=self.settings_name,
            contents=self.contents,
            shape=shape,
        )
        if record != self._record:
            write_record(self._record_path, record)
            self._record = record

    def save_hashes(self) -> None:
        self._hashes.save()

    def _find_origin(self, argument: str, own_name: str) -> str:
        if argument.startswith(SYNTHETIC_PREFIX):
            return argument
        path, under_root = Path(argument).expanduser(), self._root / own_name
        if path.exists() and path.resolve() != under_root.resolve():
            return self._origin_of(path)
        if argument != own_name and not path.exists():
            # A path that is gone is fine if it is the one that was ingested.
            if self._record is None or self._record.origin != self._origin_of(path):
                raise InputError(f"{argument} does not exist.")
            return self._record.origin
        if self._record and self._record.origin == self._origin_of(path):
            return self._record.origin

        for folder in (under_root, self.folder.path):
            if find_source(folder):
                return self._origin_of(folder)
        record = read_record(DatasetFolder(under_root).store / "dataset.json", DatasetRecord)
        if record is not None:
            self.settings_name = record.settings_name
            return record.origin
        if not under_root.exists():
            names = [store.parent.name for store in self._root.glob("*/store")]
            check_known(own_name, sorted({*KNOWN_DATASETS, *names}), "dataset or path")
        return self._origin_of(under_root)

    def _origin_of(self, path: Path) -> str:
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
        return find_source(self._root / origin)

    def _show(self, origin: str) -> str:
        return origin if origin.startswith(SYNTHETIC_PREFIX) else str(self._root / origin)

    def _absent(self) -> InputError:
        location = self._root / self._origin
        is_own_folder = location.parent == self._root
        where = DatasetFolder(location).raw if is_own_folder else location
        if self._record is not None and self._record.origin == self._origin:
            message = f"This needs the raw files again, and they are no longer in {where}."
        else:
            message = (
                f"{where} holds no dataset. Hopmill reads OGB's layout, as a folder or a zip: "
                "raw/ with edge.csv.gz or data.npz, and split/ beside it."
            )
        if is_own_folder and (known := KNOWN_DATASETS.get(self.settings_name)):
            folder = shlex.quote(str(where))
            message = (
                f"The raw files of {self.settings_name} are needed, and are not in {where}. "
                "Put OGB's zip there, or the folder that it unpacks to:\n"
                f"  mkdir -p {folder} && curl -L -C - -O --output-dir {folder} {known.url}"
            )
        return InputError(message)
