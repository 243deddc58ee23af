"""Readers that turn raw files into edges, features and labels, and the search for the right one."""

from collections.abc import Iterable
from pathlib import Path

from hopmill.errors import InputError
from hopmill.layout import DESCRIPTION_NAMES, is_url, user_path
from hopmill.settings import flatten
from pipeline.sources.archives import Bytes, zip_members
from pipeline.sources.base import Source
from pipeline.sources.dgl import find_graphsaint, find_ppi, find_reddit
from pipeline.sources.folders import Entry, Folder, LocalFolder, ZipFolder
from pipeline.sources.ogb import find_ogb
from pipeline.sources.planetoid import find_planetoid
from pipeline.sources.remote import RemoteBytes, RemoteFolder, folder_around, open_url
from pipeline.sources.tables.description import (
    NONE,
    TABLES,
    Description,
    TableSpec,
    conventional_name,
    has_table_suffix,
    read_description,
)
from pipeline.sources.tables.source import TableSource
from pipeline.sources.zarr_group import find_zarr

# A finder knows one layout. It returns a source if that layout's files lie directly in the folder.
FIXED_LAYOUTS = [find_zarr, find_ogb, find_graphsaint, find_reddit, find_ppi, find_planetoid]
# Where else to look, in order. A zip that was unpacked in raw/ adds a folder, with a raw/ in it.
SEARCHED_FOLDERS = ("raw", "raw/raw", "raw/*", "raw/*/raw", "*/raw")


def find_source(location: "Entry | None") -> Source | None:
    """The dataset that `location` is or holds. A folder is preferred to the zip it came from."""
    if isinstance(location, Bytes):
        name = location.name.lower()
        if name.endswith(".zip") and not has_table_suffix(name.removesuffix(".zip")):
            folder = ZipFolder(location.name, zip_members(location))
            return _search(folder, ("*", *SEARCHED_FOLDERS))
        return _source_of_file(location)
    if location is None:
        return None
    if found := _search(location, SEARCHED_FOLDERS):
        return found
    zips = [entry for pattern in ("*.zip", "raw/*.zip") for _, entry in location.glob(pattern)]
    _check_single(zips, f"{location.name} holds several zip files")
    return find_source(zips[0]) if zips else None


def _search(top: Folder, patterns: Iterable[str], only_fixed: bool = False) -> Source | None:
    """The dataset in `top` itself, or else under the first pattern that has one."""
    finders = FIXED_LAYOUTS if only_fixed else [_find_described, *FIXED_LAYOUTS, _find_tables]

    def find_in(folder: Folder) -> Source | None:
        return next(filter(None, (find(folder) for find in finders)), None)

    if found := find_in(top):
        return found
    for pattern in patterns:
        folders = (entry for _, entry in top.glob(pattern) if isinstance(entry, Folder))
        if sources := list(filter(None, map(find_in, folders))):
            _check_single(sources, f"{top.name} holds several datasets")
            return sources[0]
    return None


def _find_described(folder: Folder) -> Source | None:
    # A web server may not list its folders, so there the file is asked for by name.
    find = folder.child if isinstance(folder, RemoteFolder) else folder.file
    file = next(filter(None, map(find, DESCRIPTION_NAMES)), None)
    return _described(file, folder) if isinstance(file, Bytes) else None


def _find_tables(folder: Folder) -> Source | None:
    is_here = any(conventional_name(folder, table) for table in ("nodes", "edges"))
    return TableSource(folder, Description()) if is_here else None


def _source_of_file(file: Bytes) -> Source:
    if isinstance(file, RemoteBytes):
        folder: Folder = folder_around(file)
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
    if extra := description.model_fields_set - {"layout", "folder", "settings"}:
        raise InputError(f"{folder.name}: `{min(extra)}` is a key of tables, and layout is fixed.")
    if (source := _search(folder, SEARCHED_FOLDERS, only_fixed=True)) is None:
        source = TableSource(folder, description)
        source.missing = f"{folder.name} has none of the files of the layout that is described"
    source.settings = {**source.settings, **flatten(description.settings)}
    return source


def _check_single(found: "list[Entry] | list[Source]", problem: str) -> None:
    if len(found) > 1:
        names = ", ".join(each.name for each in found)
        raise InputError(f"{problem}: {names}. Keep only one there.")
