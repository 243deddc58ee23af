"""Which files make up a table."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from urllib.parse import unquote

from hopmill.errors import InputError
from pipeline.sources.archives import Bytes
from pipeline.sources.folders import Entry, Folder
from pipeline.sources.tables.description import TableSpec

COMPRESSIONS = {"gz", "gzip", "bz2", "xz", "zst", "zstd", "lz4", "zip"}
SUFFIXES = {"csv", "tsv", "tab", "txt", "dat", "parquet", "pq", "snappy", "npy", *COMPRESSIONS}
# Formats that cannot be read. A file such as features.pt is refused, and not silently ignored.
FOREIGN_SUFFIXES = {
    *("npz", "pkl", "pickle", "pt", "pth", "safetensors", "h5", "hdf5", "mat", "rds", "bin", "mtx"),
    *("xls", "xlsx", "ods", "json", "jsonl", "feather", "arrow", "orc", "avro"),
}
PUBLISHED_EDGES = re.compile(r"out\.[\w-]+|(?!feat).+\.mtx(\.gz)?")  # KONECT, Matrix Market.
NO_VALUE = "__HIVE_DEFAULT_PARTITION__"
# A folder with one of these in it also holds files whose rows were deleted, or never committed.
UNSAFE_FOLDERS = {
    "_delta_log": "is a Delta table. Export it as plain Parquet",
    ".hoodie": "is a Hudi table. Export it as plain Parquet",
    "_temporary": "is from a Spark job that has not finished",
}


@dataclass(frozen=True)
class PartFile:
    """One of a table's files."""

    path: str  # From the dataset's folder.
    file: Bytes
    constants: Mapping[str, str | None]  # Columns that its folders' names give, as `year=2026`.

    @property
    def is_header(self) -> bool:
        """Graph databases export the header as a file of its own, such as PAYS_header.csv."""
        return bool(re.search(r"(^|[/_.-])headers?(\.\w+)*$", self.path.lower()))


def conventional_name(folder: Folder, table: str) -> str | None:
    """The file or folder that is named after the table, such as edges.csv.gz or Edges/."""
    endings = {
        name: set(words[1:])
        for name in folder.names
        if (words := name.lower().split("."))[0] == table
    }
    names = [name for name in endings if endings[name] <= SUFFIXES]
    if not names and table == "features":
        names = [name for name in endings if endings[name] & FOREIGN_SUFFIXES]
    if not names and table == "edges":
        published = filter(PUBLISHED_EDGES.fullmatch, folder.names)
        names = [name for name in published if ".mtx" in name or not has_table_suffix(name)]
    if len(names) > 1:  # If one were picked, an edit to the other would be silently ignored.
        raise InputError(
            f"Two files in {folder.name} hold the same thing: {', '.join(names)}. Keep only one "
            f"there, or name it in dataset.yaml as `{table}: {names[0]}`."
        )
    return names[0] if names else None


def has_table_suffix(name: str) -> bool:
    return "." in name[1:] and name.lower().rpartition(".")[2] in SUFFIXES | FOREIGN_SUFFIXES


def find_parts(folder: Folder, spec: TableSpec) -> tuple[list[PartFile], str | None]:
    """The table's files in order, and a message if one of its patterns matches no file."""
    parts: dict[tuple[str | None, str], PartFile] = {}
    missing = None
    for split, pattern in _patterns(spec):
        found = [part for match in folder.glob(pattern) for part in _parts(*match, split)]
        parts |= {(split, part.path): part for part in sorted(found, key=_in_number_order)}
        if not found:
            missing = missing or f"{folder.name}/{pattern} is missing, or holds no file"
    return sorted(parts.values(), key=lambda part: not part.is_header), missing


def would_include(spec: TableSpec, path: str) -> bool:
    """Whether one of the table's patterns matches this file, or a folder that it is in."""
    names = path.split("/")
    return any(
        len(wanted := pattern.rstrip("/").split("/")) <= len(names)
        and all(a == b or fnmatchcase(a, b) for a, b in zip(names, wanted, strict=False))
        for _, pattern in _patterns(spec)
    )


def _patterns(spec: TableSpec) -> list[tuple[str | None, str]]:
    """Each pattern under `files`, with the name of the split that it is listed under, if any."""
    if isinstance(spec.files, dict):
        return [(split, each) for split, patterns in spec.files.items() for each in patterns]
    return [(None, pattern) for pattern in spec.files or []]


def _parts(path: str, entry: Entry, split: str | None) -> Iterator[PartFile]:
    if isinstance(entry, Folder):
        for name in UNSAFE_FOLDERS.keys() & entry.names:
            raise InputError(f"{entry.name} {UNSAFE_FOLDERS[name]}.")
        for name in filter(_is_data, entry.names):
            yield from _parts(f"{path}/{name}", entry.require(name), split)
    elif _is_data(path.rpartition("/")[2]):
        pairs = (name.partition("=") for name in path.split("/")[:-1] if "=" in name)
        constants = {
            unquote(key): None if value == NO_VALUE else unquote(value) for key, _, value in pairs
        }
        yield PartFile(path, entry, constants | ({"split": split} if split else {}))


def _in_number_order(part: PartFile) -> list[str | int]:
    """part-2 comes before part-10, which matters where row i is node i."""
    words = re.split("([0-9]+)", part.path)
    return [int(word) if index % 2 else word for index, word in enumerate(words)]


def _is_data(name: str) -> bool:
    """Not a marker or a checksum, such as _SUCCESS or .part-0.crc."""
    is_marker = name.startswith(".") or (name.startswith("_") and "=" not in name)
    return not is_marker and not name.endswith((".crc", "$folder$"))
