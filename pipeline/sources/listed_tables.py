"""Which files a user's tables have, and which others they would take if those were there."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from pathlib import Path

from pipeline.sources.base import Source
from pipeline.sources.tables.description import TABLES, Description, TableSpec
from pipeline.sources.tables.files import Part

TABLE_KEYS = {f"the {table} table": table for table in TABLES}  # By their names in `contents`.


class ListedTables(Source):
    description: Description
    tables: dict[str, tuple[TableSpec, list[Part]]]

    @property
    def files(self) -> Mapping[str, Mapping[str, Path | str]]:
        return {
            name: {part.path: part.file.origin for part in self.tables[table][1]}
            for name, table in TABLE_KEYS.items()
            if table in self.tables
        }

    def would_read(self, name: str, path: str | None) -> bool:
        if (table := TABLE_KEYS.get(name)) is None:
            return False
        if table not in self.tables:
            is_left_out = getattr(self.description, table) is not None  # As `features: none`.
            has_its_name = path is None or path.lower().replace("/", ".").split(".")[0] == table
            return has_its_name and not is_left_out
        files = self.tables[table][0].files or []
        groups = files.values() if isinstance(files, dict) else [files]
        return path is None or any(_matches(path, pattern) for each in groups for pattern in each)

    def way_to_leave_out(self, name: str) -> str | None:
        if (table := TABLE_KEYS[name]) in self.tables:
            return f"list the files that are left under `{table}` in dataset.yaml"
        return f"say `{table}: none` in dataset.yaml"


def _matches(path: str, pattern: str) -> bool:
    """Whether the pattern names the file, or a folder that it is in."""
    names, wanted = path.split("/"), pattern.rstrip("/").split("/")
    pairs = zip(names, wanted, strict=False)
    return len(wanted) <= len(names) and all(a == b or fnmatchcase(a, b) for a, b in pairs)
