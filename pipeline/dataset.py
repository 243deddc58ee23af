"""A dataset's raw files as they are now, beside what its store was made from."""

import shlex
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from hopmill.errors import InputError
from hopmill.layout import (
    DatasetFolder,
    check_name,
    dataset_name,
    is_url,
)
from pipeline.catalog import KNOWN_DATASETS
from pipeline.engine.records import fingerprint, write_record
from pipeline.origins import (
    RECORD_NAME,
    DatasetRecord,
    EarlierData,
    find_origin,
    is_path,
    open_origin,
    read_dataset_record,
)
from pipeline.raw_hashes import RawHashes
from pipeline.sources import remote
from pipeline.sources.base import GraphShape, Source
from pipeline.vanished import VANISHED_DESCRIPTION, Vanished, vanished_by_name, vanished_files

HASHES_NAME = "raw-hashes.json"
OWN_DATA = "own-data"  # Its entry in stages.yaml.


class Dataset:
    def __init__(self, argument: str, root: Path, name: str | None) -> None:
        plain_name = dataset_name(argument)
        self._root = root
        self.folder = DatasetFolder(root / check_name(name or plain_name, "--name"))
        self._record = read_dataset_record(self.folder)
        self.hashes = RawHashes(self.folder.store / HASHES_NAME)
        stored = self._record.origin if self._record else None
        self._origin = find_origin(argument, self.folder, stored)
        # With --name, the files may be known from the dataset that has their own name.
        records = (self._record, read_dataset_record(DatasetFolder(root / plain_name)))
        earlier = (each.settings_name for each in records if each and each.origin == self._origin)
        self.settings_name = next(earlier, plain_name)
        # OGB's loader names its folders with an underscore.
        names = (known.replace("_", "-") for known in (plain_name, self.folder.name))
        self._found = open_origin(self._origin, root)
        self.source = self._found if self._found and not self._found.missing else None
        self.is_remote = is_url(self._origin)
        # With some files gone, dataset.yaml may be among them, and its settings still hold.
        is_undescribed = self.source is None and not (self._found and self._found.has_description)
        known = (self._record if is_undescribed else None) or self._found
        self.settings: Mapping[str, Any] = known.settings if known else {}
        self.library_bytes = known.library_bytes if known else 0
        if known is self._found and self._found and self.is_remote:
            self.library_bytes += remote.LIBRARY_BYTES
        if self._found.is_own if self._found else self.settings_name == OWN_DATA:
            self.settings_name = OWN_DATA  # Even in a folder that has a published dataset's name.
        else:
            fallback = plain_name if self.settings_name == OWN_DATA else self.settings_name
            self.settings_name = next(filter(KNOWN_DATASETS.get, names), fallback)

    @property
    def download_name(self) -> str | None:
        """The known dataset that this is, if it has never been here."""
        is_absent = self._found is None and self._record is None
        is_known = self._origin == self.settings_name and self._origin in KNOWN_DATASETS
        return self._origin if is_absent and is_known else None

    @property
    def is_own_tables(self) -> bool:
        """Only tables name their contents so, and those outlast the raw files."""
        return any(name.endswith(" table") for name in self.contents)

    @property
    def has_catalog_shape(self) -> bool:
        is_slow = self.source is not None and self.source.is_slow_to_open
        return is_slow and self.settings_name in KNOWN_DATASETS

    @property
    def raw_files(self) -> list[Path]:
        contents = self._found.contents.values() if self._found else ()
        return [part for content in contents for part in content if isinstance(part, Path)]

    @cached_property
    def shape(self) -> GraphShape:
        """The graph's counts. Opening an archive can take a pass over it, so known ones serve."""
        if self._record is not None and self._record.contents == self.contents:
            return self._record.shape
        if self._found is not None and not self.has_catalog_shape:
            return self.require_source().shape
        if self.settings_name not in KNOWN_DATASETS:
            raise self.absent()
        counts = KNOWN_DATASETS[self.settings_name].counts
        label_columns = counts.classes if counts.is_multilabel else 1
        return GraphShape(
            counts.nodes, counts.edges, counts.features, counts.targets, label_columns
        )

    @cached_property
    def contents(self) -> dict[str, str]:
        """A fingerprint of each raw file. Once they are removed, those they had."""
        record, contents = self._record, self._found_contents
        is_same_place = record is not None and (
            record.origin == self._origin
            or Path(record.origin).parts[:1] == Path(self._origin).parts[:1] == (self.folder.name,)
        )
        if self.source is None:
            if record and is_same_place and contents.items() <= record.contents.items():
                return record.contents
            raise self.absent()
        if record and not is_same_place and record.contents != contents:
            raise InputError(
                f"{self.folder.path} holds a dataset from {self._show(record.origin)}, and "
                f"{self._show(self._origin)} has other content. Give it a name of its own with "
                "--name."
            )
        return contents

    def require_source(self) -> Source:
        if self.source is None:
            raise self.absent()
        return self.source

    @cached_property
    def vanished(self) -> list[Vanished]:
        """Files of the last ingest that have gone, and that a run would go on without."""
        record, source = self._record, self.source
        if record is None or source is None:
            return []
        is_same = self.contents == record.contents and self.settings == record.settings
        if record.earlier and self.contents == record.earlier.contents:
            return []  # The files are back as the bundles had them.
        found = []
        if source.has_description is False and not is_same and self._had_description(record):
            found.append(VANISHED_DESCRIPTION)
        if record.files is not None:
            return [*found, *vanished_files(record.files, self._file_hashes, source)]
        changed = [name for name, old in record.contents.items() if self.contents.get(name) != old]
        names = [name for name, _ in self.hashes.saved_files]
        return [*found, *vanished_by_name(changed, names, self._file_hashes, source)]

    def is_only_copy(self, contents: Mapping[str, str]) -> bool:
        """Whether the raw files no longer give an ingest, and no run has replaced it."""
        if self.source is not None and contents == self._found_contents:
            return False
        if (record := self._record) is None:
            return True
        return contents in (record.contents, record.earlier and record.earlier.contents)

    def save_hashes(self) -> None:
        # A record that lists no files has only the saved hashes to tell what they were.
        record = self._record
        if record is None or record.files is not None or record.contents == self._found_contents:
            self.hashes.save()

    def remember(self, shape: GraphShape, outputs: dict[str, str]) -> None:
        """Note a finished ingest."""
        old, self.shape = read_dataset_record(self.folder), shape
        earlier = old and old.earlier
        if old and not earlier and old.contents != self.contents:
            earlier = EarlierData(contents=old.contents, outputs=old.outputs)
        files, has_description = (old.files, old.has_description) if old else (None, None)
        if self.source is not None:
            files, has_description = self._file_hashes, self.source.has_description
        self._record = DatasetRecord(
            origin=self._origin,
            settings_name=self.settings_name,
            settings=dict(self.settings),
            library_bytes=self.library_bytes,
            contents=self.contents,
            shape=shape,
            outputs=outputs,
            files=files,
            has_description=has_description,
            earlier=earlier,
        )
        if self._record != old:
            write_record(self.folder.store / RECORD_NAME, self._record)
        self.save_hashes()

    @contextmanager
    def committing(self) -> Iterator[bool]:
        """For a run that has succeeded. Yields whether the data is new since the last such run."""
        record = self._record = read_dataset_record(self.folder)
        if record is None or (earlier := record.earlier) is None:
            yield False
            return
        yield earlier.contents != record.contents and earlier.outputs != record.outputs
        record.earlier = None
        write_record(self.folder.store / RECORD_NAME, record)

    def _had_description(self, record: DatasetRecord) -> bool:
        if record.has_description is not None:
            return record.has_description
        # The record does not say. But only a description gives settings, or reads the very same
        # files in another way.
        now = sorted((file.name, hash_) for file, hash_ in self._raw_hashes.items())
        return bool(record.settings) or (bool(now) and now == sorted(self.hashes.saved_files))

    @cached_property
    def _raw_hashes(self) -> dict[Path, str]:
        return self.hashes.of(self.raw_files)

    def _hashed(self, part: Path | str) -> str:
        return self._raw_hashes[part] if isinstance(part, Path) else part

    @cached_property
    def _found_contents(self) -> dict[str, str]:
        contents = self._found.contents if self._found else {}
        return {name: fingerprint([*map(self._hashed, parts)]) for name, parts in contents.items()}

    @cached_property
    def _file_hashes(self) -> dict[str, dict[str, str]]:
        return {
            name: {path: self._hashed(origin) for path, origin in files.items()}
            for name, files in self.require_source().files.items()
        }

    def _show(self, origin: str) -> str:
        return str(self._root / origin) if is_path(origin) else origin

    def absent(self) -> InputError:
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
