"""Finds a user's own tables: by their names, by dataset.yaml, or as one file of edges."""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from hopmill.errors import InputError
from hopmill.layout import DESCRIPTION_NAMES, is_url, user_path
from hopmill.settings import flatten
from pipeline.sources.archives import Bytes
from pipeline.sources.base import ARROW_BYTES, Content, GraphShape, Source
from pipeline.sources.folders import Folder, LocalFolder
from pipeline.sources.remote import RemoteBytes, RemoteFolder, open_url
from pipeline.sources.tables.description import (
    NONE,
    TABLES,
    Description,
    TableSpec,
    read_description,
)
from pipeline.sources.tables.files import (
    PartFile,
    conventional_name,
    find_parts,
    has_table_suffix,
    would_include,
)

if TYPE_CHECKING:
    from pipeline.sources.tables.schema import Schema

TABLE_KEYS = {f"the {table} table": table for table in TABLES}  # By their keys in `contents`.
LABEL_KEYS = {"positive", "unlabelled", "label_separator", "labels_as_written"}
FEATURE_FILE = re.compile(r"(?i)(node.?)?(feat|emb|attr)|x\.")


def find_described(folder: Folder) -> Source | None:
    # A web server may not list its folders, so there the file is asked for by name.
    find = folder.child if isinstance(folder, RemoteFolder) else folder.file
    file = next(filter(None, map(find, DESCRIPTION_NAMES)), None)
    return _described(file, folder) if isinstance(file, Bytes) else None


def find_tables(folder: Folder) -> Source | None:
    is_here = any(conventional_name(folder, table) for table in ("nodes", "edges"))
    return TableSource(folder, Description()) if is_here else None


def source_of_file(file: Bytes) -> Source:
    if isinstance(file, RemoteBytes):
        folder: Folder = RemoteFolder.around(file)
    else:
        folder = LocalFolder(Path(file.name).parent)
    name = file.name.rpartition("/")[2]
    if name.lower().endswith((".yaml", ".yml")):
        return _described(file, folder)
    others = {table: TableSpec(files=[NONE]) for table in TABLES}
    return TableSource(folder, Description.model_validate(others | {"edges": {"files": name}}))


def _described(file: Bytes, folder: Folder) -> Source:
    description = read_description(file)
    if (place := description.folder) == ".":
        return _source(folder, description)
    # One in a zip or at a URL is not trusted to point at this machine's files, or at other hosts.
    if not isinstance(folder, LocalFolder):
        raise InputError(f"{file.name}: only a description on this machine may give a folder.")
    found = open_url(place) if is_url(place) else LocalFolder(folder.path / user_path(place))
    if not isinstance(found, Folder):
        raise InputError(f"{file.name}: the folder {place} does not exist.")
    return _source(found, description)


def _source(folder: Folder, description: Description) -> Source:
    if description.layout == "tables":
        return TableSource(folder, description, has_description=True)
    from pipeline.sources import find_fixed_layout  # Not at the top, as it imports this module.

    if extra := description.model_fields_set - {"layout", "folder", "settings"}:
        raise InputError(f"{folder.name}: `{min(extra)}` is a key of tables, and layout is fixed.")
    if (source := find_fixed_layout(folder)) is None:
        source = TableSource(folder, description)
        source.missing = f"{folder.name} has none of the files of the layout that is described"
    source.settings = {**source.settings, **flatten(description.settings)}
    return source


class TableSource(Source):
    is_own = True
    library_bytes = ARROW_BYTES

    def __init__(
        self, folder: Folder, description: Description, has_description: bool = False
    ) -> None:
        self.has_description = has_description
        self.name, self.description, self.settings = folder.name, description, description.settings
        self.tables: dict[str, tuple[TableSpec, list[PartFile]]] = {}
        contents: dict[str, Content] = {}
        for key, table in TABLE_KEYS.items():
            spec: TableSpec | None = getattr(description, table)
            if spec is None or spec.files is None:
                name = conventional_name(folder, table)
                if name is None and (spec or table == "edges"):
                    self.missing = self.missing or (
                        f"{folder.name} has no {table}.csv, {table}.parquet or {table}/, and no "
                        f"dataset.yaml that names another file, as `{table}: FILE` would"
                    )
                if name is None:
                    continue
                spec = (spec or TableSpec()).model_copy(update={"files": [name]})
            elif spec.files == [NONE] and table != "edges":
                continue
            parts, missing = find_parts(folder, spec)
            self.missing = self.missing or missing
            if not missing:
                self.tables[table] = spec, parts
                files = (each for part in parts for each in (part.path, part.file.origin))
                contents[key] = [spec.model_dump_json(exclude_defaults=True), *files]
        self.folder = folder
        of_labels = description.model_dump_json(include=LABEL_KEYS)
        contents["the description of the labels"] = [of_labels]
        others = {"folder", "settings", *TABLES, *LABEL_KEYS}
        if (rest := description.model_dump_json(exclude=others, exclude_defaults=True)) != "{}":
            contents["the description of the graph"] = [rest]
        self.contents = contents

    @property
    def files(self) -> Mapping[str, Mapping[str, Path | str]]:
        return {
            key: {part.path: part.file.origin for part in self.tables[table][1]}
            for key, table in TABLE_KEYS.items()
            if table in self.tables
        }

    def would_read(self, name: str, path: str | None) -> bool:
        if (table := TABLE_KEYS.get(name)) is None:
            return False
        if table in self.tables:
            return path is None or would_include(self.tables[table][0], path)
        is_left_out = getattr(self.description, table) is not None  # As `features: none`.
        has_its_name = path is None or path.lower().replace("/", ".").split(".")[0] == table
        return has_its_name and not is_left_out

    def way_to_leave_out(self, name: str) -> str | None:
        if (table := TABLE_KEYS[name]) in self.tables:
            return f"list the files that are left under `{table}` in dataset.yaml"
        return f"say `{table}: none` in dataset.yaml"

    @property
    def unused(self) -> Sequence[str]:
        return self._other_files if self.description.edges is None else []

    @property
    def _other_files(self) -> list[str]:
        used = {part.path.partition("/")[0] for _, parts in self.tables.values() for part in parts}
        return [name for name in self.folder.names if name not in used and has_table_suffix(name)]

    @cached_property
    def schema(self) -> "Schema":
        from pipeline.sources.tables.infer import infer_schema  # Only tables pay for Arrow.

        schema = infer_schema(self.tables, self.known_features)
        has_none = not schema.giving("features") and self.description.features is None
        if has_none and (name := next(filter(FEATURE_FILE.match, self._other_files), None)):
            raise InputError(
                f"{self.name}/{name} looks like the features, and no table has any. Say "
                f"`features: {name}` in dataset.yaml or, to go without, `features: none`."
            )
        return schema

    @cached_property
    def shape(self) -> GraphShape:
        return self.schema.estimate_shape()
