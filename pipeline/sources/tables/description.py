"""dataset.yaml, and the files that it makes a table of. A key that is None is to be inferred."""

import codecs
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Annotated, Any, Literal
from urllib.parse import unquote

from pydantic import BeforeValidator, Field, PositiveInt, ValidationError, field_validator

from hopmill.errors import InputError
from hopmill.settings import Settings, check_known, parse_yaml
from pipeline.sources.archives import Bytes
from pipeline.sources.folders import Entry, Folder

MAX_DESCRIPTION_BYTES = 1 << 24
NONE = "none"
SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "whitespace": " ", "space": " "}

# One name or several.
Names = Annotated[list[str], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)]

Quotes = Literal["doubled", "backslash", "none"]
Mark = Literal[".", ",", "none"]
Comments = bool | Literal["spaced"]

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


def _key(description: str, **limits: Any) -> Any:
    """A key that is inferred unless it is given."""
    return Field(default=None, description=description, **limits)


class TableSpec(Settings):
    """A column is given by its name or its position, from 0, or from the end if negative.

    The fields' order and defaults are part of a stored dataset's fingerprint.
    """

    files: Names | dict[str, Names] | None = _key("Files, folders or patterns; or those by split.")
    id: str | None = _key("The column of node ids. With none, row i is node i.")
    source: str | None = _key("The column of each edge's source.")
    target: str | None = _key("The column of each edge's target.")
    label: Names | None = _key("The column of labels, or a 0/1 column for each class.")
    split: Names | None = _key("The column of splits, or a true-or-false column for each.")
    features: Names | None = _key("The columns of features.")
    vectors: dict[str, PositiveInt] | None = _key("The length of each feature that is a vector.")
    ignore: Names = Field(default_factory=list, description="Columns to leave out.")
    bipartite: bool | None = _key("Sources and targets are two kinds of node, numbered apart.")
    first_id: int | None = _key("The number of the first node, if none has an id.", ge=0, lt=2**62)
    whole_ids: bool | None = _key("Every endpoint is a whole number, so 7.0 is 7.")

    separator: str | None = _key("What separates fields: one character, tab or whitespace.")
    header: bool | None = _key("Whether a line names the columns.")
    skip_lines: int = Field(default=0, ge=0, le=1000, description="Title lines in each file.")
    header_line: int | None = _key("The header's line in the first file.", ge=1)
    row_names: bool | None = _key("Each row starts with a field that the header does not name.")
    comments: Comments | None = _key("Lines that start with # or % are comments. spaced: `# a` is.")
    quotes: Quotes | None = _key("How a quote is written inside quotes. none: quotes are text.")
    decimal: Mark | None = _key("The decimal mark. With none, 1,234 and 1.234 are refused.")
    decimal_commas: Names | None = _key("The columns that have decimal commas, if not all do.")
    thousands: bool | None = _key("The mark that is not the decimal one separates thousands.")
    encoding: str | None = _key("The encoding of text, if it is not UTF-8.")

    @field_validator("files")
    @classmethod
    def _named(cls, files: list[str] | dict[str, list[str]]) -> object:
        for names in files.values() if isinstance(files, dict) else [files]:
            if not names or not all(name.strip("/") for name in names):
                raise ValueError("it must name a file")
        return files

    @field_validator("separator")
    @classmethod
    def _one_byte(cls, separator: str) -> str:
        separator = SEPARATOR_NAMES.get(separator, separator)
        if len(separator.encode()) != 1 or separator in '"\r\n':
            raise ValueError("it must be one ASCII character, tab or whitespace")
        return separator

    @field_validator("encoding")
    @classmethod
    def _text_encoding(cls, encoding: str) -> str:
        try:
            "".encode(codecs.lookup(encoding).name)
        except LookupError:
            raise ValueError("it must be a text encoding, such as cp1252 or utf-16") from None
        return encoding


class Description(Settings):
    folder: str = Field(default=".", description="Where the files are: a path from here, or a URL.")
    layout: Literal["tables", "fixed"] = Field(
        default="tables", description="Fixed is for a known layout, such as OGB's or Zarr."
    )
    nodes: TableSpec | None = _key("The table that lists the nodes.")
    edges: TableSpec | None = _key("The table with a row for each edge.")
    features: TableSpec | None = _key("A separate table of features.")
    labels: TableSpec | None = _key("A separate table of labels.")
    split: TableSpec | None = _key("A separate table of splits.")

    task: Literal["multiclass", "multilabel"] | None = _key("Whether a node has one label or more.")
    positive: str | None = _key("Of two classes, the one whose probability is predicted.")
    unlabelled: Names | None = _key("The labels that mean that a node has none.")
    label_separator: str | None = _key("What joins several labels of one node.", min_length=1)
    labels_as_written: bool = Field(default=False, description="Accept labels that look mistyped.")
    settings: dict[str, Any] = Field(default_factory=dict, description="As for --set.")


# The keys that only some tables have.
COLUMN_KEYS = {
    "nodes": {"id", "label", "split", "features", "vectors", "ignore"},
    "edges": {"source", "target", "bipartite", "first_id", "whole_ids", "ignore"},
    "features": {"id", "features", "vectors", "ignore"},
    "labels": {"id", "label", "ignore"},
    "split": {"id", "split", "ignore"},
}
TABLES = tuple(COLUMN_KEYS)


def table_keys(table: str) -> list[str]:
    foreign = set().union(*COLUMN_KEYS.values()) - COLUMN_KEYS[table]
    return [key for key in TableSpec.model_fields if key not in foreign]


def read_description(file: Bytes) -> Description:
    if file.size > MAX_DESCRIPTION_BYTES:
        raise InputError(f"{file.name} is over 16 MiB, the limit.")
    content = parse_yaml(bytes(file.read(0, file.size)), file.name, as_text=True)
    try:
        for key in content:
            check_known(key, Description.model_fields, "key")
        tables = {name: _table(name, content[name]) for name in TABLES if name in content}
        return Description.model_validate(content | tables)
    except ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(map(str, problem["loc"][:2]))
        raise InputError(f"{file.name}: {key} is not valid. {problem['msg']}.") from error
    except InputError as error:
        raise InputError(f"{file.name}: {error}") from error


def _table(name: str, given: Any) -> Any:
    """Checks a table's keys, and expands the short form that gives only its files."""
    if not isinstance(given, Mapping) or (name == "split" and "train" in given):
        return {"files": given}
    known = [f"{name}.{key}" for key in table_keys(name)]
    for key in given:
        check_known(f"{name}.{key}", known, "key")
    return given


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
