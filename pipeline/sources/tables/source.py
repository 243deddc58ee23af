"""Finds a user's own tables: by their names, by dataset.yaml, or as one file of edges."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hopmill.errors import InputError
from hopmill.layout import DESCRIPTION_NAMES, is_url, user_path
from pipeline.sources.archives import Bytes
from pipeline.sources.base import Content, GraphShape, Source
from pipeline.sources.folders import Folder, LocalFolder
from pipeline.sources.listed_tables import ListedTables
from pipeline.sources.remote import RemoteBytes, RemoteFolder, open_url
from pipeline.sources.tables.description import (
    NONE,
    TABLES,
    Description,
    TableSpec,
    read_description,
)
from pipeline.sources.tables.files import Part, conventional_name, find_parts, has_table_suffix

if TYPE_CHECKING:
    from pipeline.sources.tables.roles import Roles

ARROW_BYTES = 110_000_000  # With pandas, which Arrow imports wherever it is installed.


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
        return TableSource(folder, description, has_description=True)
    # A description from elsewhere has no business naming this machine's files, or other hosts.
    if not isinstance(folder, LocalFolder):
        raise InputError(f"{file.name}: only a description on this machine may give a folder.")
    found = open_url(place) if is_url(place) else LocalFolder(folder.path / user_path(place))
    if not isinstance(found, Folder):
        raise InputError(f"{file.name}: the folder {place} does not exist.")
    return TableSource(found, description, has_description=True)


class TableSource(ListedTables):
    is_own = True
    library_bytes = ARROW_BYTES

    def __init__(
        self, folder: Folder, description: Description, has_description: bool = False
    ) -> None:
        self.name, self.description = folder.name, description
        self.has_description = has_description
        self.tables: dict[str, tuple[TableSpec, list[Part]]] = {}
        contents: dict[str, Content] = {}
        for table in TABLES:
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
                contents[f"the {table} table"] = [
                    spec.model_dump_json(exclude_defaults=True),
                    *files,
                ]
        self._folder = folder
        about_labels = description.model_dump_json(exclude={"folder", "settings", *TABLES})
        self.contents = contents | {"the description of the labels": [about_labels]}

    @property
    def settings(self) -> Mapping[str, Any]:
        return self.description.settings

    @property
    def unused(self) -> Sequence[str]:
        used = {part.path.partition("/")[0] for _, parts in self.tables.values() for part in parts}
        names = self._folder.names if self.description.edges is None else []
        return [name for name in names if name not in used and has_table_suffix(name)]

    @cached_property
    def roles(self) -> "Roles":
        from pipeline.sources.tables.roles import assign_roles  # Only tables pay for Arrow.

        return assign_roles(self.tables)

    @cached_property
    def shape(self) -> GraphShape:
        return self.roles.estimate_shape()
