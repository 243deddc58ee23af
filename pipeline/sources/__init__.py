"""Readers that turn raw files into blocks of edges, features and labels."""

from collections.abc import Callable, Iterable

from hopmill.errors import InputError
from pipeline.sources.archives import Bytes
from pipeline.sources.base import Source
from pipeline.sources.dgl import find_ppi, find_reddit
from pipeline.sources.folders import Entry, Folder, ZipFolder
from pipeline.sources.graphsaint import find_graphsaint
from pipeline.sources.ogb import find_ogb
from pipeline.sources.planetoid import find_planetoid
from pipeline.sources.tables.files import has_table_suffix
from pipeline.sources.tables.source import find_described, find_tables, source_of_file
from pipeline.sources.zarr_group import find_zarr

# A finder knows one layout. It returns a source if that layout's files lie directly in the folder.
Finder = Callable[[Folder], Source | None]
FIXED_LAYOUTS: list[Finder] = [
    find_zarr,
    find_ogb,
    find_graphsaint,
    find_reddit,
    find_ppi,
    find_planetoid,
]
FINDERS = [find_described, *FIXED_LAYOUTS, find_tables]
# Where else to look, in order. A zip that was unpacked in raw/ adds a folder, with a raw/ in it.
SEARCHED_FOLDERS = ("raw", "raw/raw", "raw/*", "raw/*/raw", "*/raw")


def find_source(location: "Entry | None") -> Source | None:
    """The dataset that `location` is or holds. A folder is preferred to the zip it came from."""
    if isinstance(location, Bytes):
        name = location.name.lower()
        if name.endswith(".zip") and not has_table_suffix(name.removesuffix(".zip")):
            return _search(ZipFolder.of(location), ("*", *SEARCHED_FOLDERS))
        return source_of_file(location)
    if location is None:
        return None
    if found := _search(location, SEARCHED_FOLDERS):
        return found
    zips = [entry for pattern in ("*.zip", "raw/*.zip") for _, entry in location.glob(pattern)]
    _check_single(zips, f"{location.name} holds several zip files")
    return find_source(zips[0]) if zips else None


def find_fixed_layout(folder: Folder) -> Source | None:
    return _search(folder, SEARCHED_FOLDERS, FIXED_LAYOUTS)


def _search(top: Folder, patterns: Iterable[str], finders: list[Finder] = FINDERS) -> Source | None:
    """The dataset in `top` itself, or else under the first pattern that has one."""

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


def _check_single(found: "list[Entry] | list[Source]", problem: str) -> None:
    if len(found) > 1:
        names = ", ".join(each.name for each in found)
        raise InputError(f"{problem}: {names}. Keep only one there.")
