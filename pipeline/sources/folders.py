"""A folder of raw files, on this machine or in a zip. `remote` adds folders at a URL.

Only those go through fsspec. Its zip file system goes over every member to list each folder, which
takes minutes for a zipped Zarr array, and its local one would add nothing to pathlib.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import TypeAlias

from hopmill.errors import InputError
from pipeline.sources.archives import Bytes, FileBytes

Entry: TypeAlias = "Folder | Bytes"


class Folder(ABC):
    name: str

    @property
    @abstractmethod
    def names(self) -> list[str]:
        """Of its files and folders, sorted."""

    @abstractmethod
    def child(self, name: str) -> "Entry | None": ...

    @abstractmethod
    def parents(self) -> Sequence["Folder"]:
        """The folder that holds it. A link has two: its own, and its target's."""

    def require(self, name: str) -> Entry:
        """The child that has one of `names`. A broken link is an error, as its rows are lost."""
        if (entry := self.child(name)) is None:
            raise InputError(f"{self.name}/{name} is a broken link, or is not a plain file.")
        return entry

    def file(self, name: str) -> Bytes | None:
        found = self.child(name) if name in self.names else None
        return found if isinstance(found, Bytes) else None

    def glob(self, pattern: str) -> Iterator[tuple[str, Entry]]:
        """What the pattern matches, with its path from here. `*` skips hidden names."""
        first, _, rest = pattern.rstrip("/").partition("/")
        names = [first or "/"]
        if first not in self.names and any(mark in first for mark in "*?["):
            visible = (name for name in self.names if not name.startswith((".", "__MACOSX")))
            names = [name for name in visible if fnmatchcase(name, first)]
        for name in names:
            if (entry := self.child(name)) is not None and not rest:
                yield name, entry
            elif isinstance(entry, Folder):
                yield from ((f"{name}/{below}", found) for below, found in entry.glob(rest))

    def walk(self) -> Iterator[tuple[str, Bytes]]:
        """Every file below, with its path from here."""
        for name in self.names:
            if isinstance(entry := self.require(name), Folder):
                yield from ((f"{name}/{below}", file) for below, file in entry.walk())
            else:
                yield name, entry


def open_path(path: Path) -> "Entry | None":
    return LocalFolder(path) if path.is_dir() else FileBytes(path) if path.is_file() else None


class LocalFolder(Folder):
    def __init__(self, path: Path) -> None:
        self.path, self.name = path, str(path)

    @cached_property
    def names(self) -> list[str]:
        return sorted(path.name for path in self.path.iterdir())

    def child(self, name: str) -> "Entry | None":
        return open_path(self.path / name)

    def parents(self) -> Sequence[Folder]:
        return [LocalFolder(self.path.absolute().parent), LocalFolder(self.path.resolve().parent)]


class ZipFolder(Folder):
    """Nothing is unpacked, so a member's name is never used as a path on the disk."""

    def __init__(self, name: str, members: Mapping[str, Bytes], *parents: Folder) -> None:
        self.name, self._parents = name, parents
        self._children: dict[str, dict[str, Bytes]] = {}
        for path, member in members.items():
            first, _, rest = path.partition("/")
            self._children.setdefault(first, {})[rest] = member

    @cached_property
    def names(self) -> list[str]:
        return sorted(self._children)

    def child(self, name: str) -> "Entry | None":
        if (below := self._children.get(name)) is None:
            return None
        return below.get("") or ZipFolder(f"{self.name}/{name}", below, self)

    def parents(self) -> Sequence[Folder]:
        return self._parents
