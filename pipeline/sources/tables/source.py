"""A user's own tables: those that dataset.yaml names, or else those with the usual names."""

import re
from functools import cached_property
from typing import TYPE_CHECKING

from hopmill.errors import InputError
from hopmill.history import TIMED_ROWS
from pipeline.sources.base import ARROW_BYTES, Content, GraphShape, Source, Table
from pipeline.sources.folders import Folder
from pipeline.sources.sparse import open_array
from pipeline.sources.tables.description import (
    GROUPS,
    NONE,
    TABLES,
    Description,
    PartFile,
    TableName,
    TableSpec,
    conventional_name,
    find_parts,
    has_table_suffix,
    would_include,
)

if TYPE_CHECKING:
    from pipeline.sources.tables.schema import Schema

LABEL_KEYS = {"positive", "unlabelled", "label_separator", "labels_as_written"}
FEATURE_FILE = re.compile(r"(?i)(node.?)?(feat|emb|attr)|x\.")


class TableSource(Source):
    is_own = True
    library_bytes = ARROW_BYTES

    def __init__(
        self, folder: Folder, description: Description, has_description: bool = False
    ) -> None:
        self.has_description = has_description
        self.name, self.description, self.settings = folder.name, description, description.settings
        if description.has_timed_labels:
            self.settings = {TIMED_ROWS: True, **self.settings}
        self.tables: dict[TableName, tuple[TableSpec, list[PartFile]]] = {}
        self._names = {f"the {name} table": name for name in description.tables}
        contents: dict[str, Content] = {}
        for key, name in self._names.items():
            if (spec := self._with_files(folder, name)) is None:
                continue
            parts, missing = find_parts(folder, spec)
            self.missing = self.missing or missing
            if not missing:
                self.tables[name] = spec, parts
                files = (each for part in parts for each in (part.path, part.file.origin))
                contents[key] = [spec.model_dump_json(exclude_defaults=True), *files]
        self.folder, self.contents = folder, contents
        self.files = {
            f"the {name} table": {part.path: part.file.origin for part in parts}
            for name, (_, parts) in self.tables.items()
        }
        self.unused = [] if description.edges or description.relations else self._other_files
        of_labels = description.model_dump_json(include=LABEL_KEYS)
        contents["the description of the labels"] = [of_labels]
        others = {"folder", "settings", *TABLES, *GROUPS.values(), *LABEL_KEYS}
        if (rest := description.model_dump_json(exclude=others, exclude_defaults=True)) != "{}":
            contents["the description of the graph"] = [rest]
        if order := [str(name) for name in description.tables if name.own]:
            contents["the list of node types and relations"] = order

    def _with_files(self, folder: Folder, name: TableName) -> TableSpec | None:
        """The table's spec, or None if there is no such table."""
        spec = self.description.tables[name]
        if spec is not None and spec.files is not None:
            return None if spec.files == [NONE] and name.kind != "edges" else spec
        if name.own:
            return None
        if file := conventional_name(folder, name.kind):
            return (spec or TableSpec()).model_copy(update={"files": [file]})
        if spec or name.kind == "edges":
            self.missing = self.missing or (
                f"{folder.name} has no {name}.csv, {name}.parquet or {name}/, and no "
                f"dataset.yaml that names another file, as `{name}: FILE` would"
            )
        return None

    def would_read(self, name: str, path: str | None) -> bool:
        if (table := self._names.get(name)) is None:
            return False
        if table in self.tables:
            return path is None or would_include(self.tables[table][0], path)
        is_left_out = self.description.tables[table] is not None  # As `features: none`.
        has_its_name = path is None or path.lower().replace("/", ".").split(".")[0] == table.kind
        return has_its_name and not is_left_out

    def way_to_leave_out(self, name: str) -> str | None:
        if (table := self._names[name]) in self.tables:
            return f"list the files that are left under `{table}` in dataset.yaml"
        return f"say `{table}: none` in dataset.yaml"

    @property
    def _other_files(self) -> list[str]:
        used = {part.path.partition("/")[0] for _, parts in self.tables.values() for part in parts}
        return [name for name in self.folder.names if name not in used and has_table_suffix(name)]

    @cached_property
    def schema(self) -> "Schema":
        from pipeline.sources.tables.infer import infer_schema  # Only tables pay for Arrow.

        schema = infer_schema(self.description, self.tables, self.like)
        has_none = not schema.has_features and self.description.features is None
        if has_none and (name := next(filter(FEATURE_FILE.match, self._other_files), None)):
            raise InputError(
                f"{self.name}/{name} looks like the features, and no table has any. Say "
                f"`features: {name}` in dataset.yaml or, to go without, `features: none`."
            )
        return schema

    @cached_property
    def feature_array(self) -> Table | None:
        _, parts = self.tables.get(TableName("features"), (None, []))
        is_array = len(parts) == 1 and parts[0].path.lower().endswith((".npy", ".npz"))
        return open_array(parts[0].file) if is_array else None

    @cached_property
    def shape(self) -> GraphShape:
        return self.schema.estimate_shape()
