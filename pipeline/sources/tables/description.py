"""dataset.yaml, and the files that it makes a table of. A key that is None is to be inferred."""

import codecs
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Annotated, Any, Literal, NamedTuple
from urllib.parse import unquote

from pydantic import (
    BeforeValidator,
    Field,
    PositiveInt,
    PrivateAttr,
    ValidationError,
    field_validator,
)

from hopmill.errors import InputError
from hopmill.settings import Settings, check_known, key_lines, parse_yaml, reason_of
from hopmill.wording import show, some
from pipeline.sources.archives import Bytes
from pipeline.sources.folders import Entry, Folder

MAX_DESCRIPTION_BYTES = 1 << 24
MAX_TYPES_OR_RELATIONS = 200
NONE = "none"
SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "whitespace": " ", "space": " "}

# One name or several.
Names = Annotated[list[str], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)]

Quotes = Literal["doubled", "backslash", "none"]
Mark = Literal[".", ",", "none"]
TimeFormat = Literal["dates", "numbers", "unix_seconds", "unix_milliseconds"]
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

    files: Names | dict[str, Names] | None = _key(
        "The table's files, folders or patterns, as one list or as one for each split."
    )
    id: str | None = _key("The column of node ids. With none, row i is node i.")
    source: str | None = _key("The column of each edge's source.")
    target: str | None = _key("The column of each edge's target.")
    label: Names | None = _key("The column of labels, or a 0/1 column for each class.")
    split: Names | None = _key("The column of splits, or a true-or-false column for each.")
    features: Names | None = _key("The columns of numbers.")
    vectors: dict[str, PositiveInt] | None = _key("The length of each feature that is a vector.")
    ignore: Names = Field(default_factory=list, description="Columns to leave out.")
    bipartite: bool | None = _key(
        "Whether sources and targets are two kinds of node, numbered separately."
    )
    first_id: int | None = _key(
        "The number of the first node, if the nodes have no ids.", ge=0, lt=2**62
    )
    whole_ids: bool | None = _key(
        "Whether every endpoint is a whole number, so that 7.0 is the node 7."
    )

    separator: str | None = _key("What separates fields: one character, tab or whitespace.")
    header: bool | None = _key("Whether a line names the columns.")
    skip_lines: int = Field(
        default=0, ge=0, le=1000, description="The number of title lines to skip in each file."
    )
    header_line: int | None = _key("The line number of the header in the first file.", ge=1)
    row_names: bool | None = _key(
        "Whether each row starts with a field that the header does not name."
    )
    comments: Comments | None = _key(
        "Whether lines that start with # or % are comments. With `spaced`, only if a space follows."
    )
    quotes: Quotes | None = _key(
        "How a quote is escaped inside quotes. With `none`, quotes are ordinary text."
    )
    decimal: Mark | None = _key("The decimal mark. With none, 1,234 and 1.234 are refused.")
    decimal_commas: Names | None = _key("The columns that have decimal commas, if not all do.")
    thousands: bool | None = _key(
        "Whether numbers have a thousands separator, as in 1,234.5 or 1.234,5."
    )
    encoding: str | None = _key("The encoding of text, if it is not UTF-8.")

    categorical: Names | None = _key("The columns of categories.")
    text: Names | None = _key("The columns of free text, or of tags.")
    dates: Names | None = _key("The columns of dates, with or without times.")
    day_first: bool | None = _key(
        "Whether dates put the day first, so that 03/04/2020 is in April."
    )
    weight: str | None = _key("The column of each edge's weight in the hops.")
    between: tuple[str, str] | None = _key("The node types of the source and the target.")
    node_type: str | None = _key("The type of the nodes that a separate table is about.")
    time: str | None = _key("The column of each edge's or label's time. It is never guessed.")
    time_format: TimeFormat | None = _key("Whether the times are dates, or which kind of number.")
    day_end: bool | None = _key(
        "Whether a date with no time means the end of that day, not its start."
    )
    directed_statistics: bool | None = _key(
        "Whether a node's statistics tell its incoming edges from its outgoing ones."
    )

    @field_validator("files")
    @classmethod
    def _named(cls, files: list[str] | dict[str, list[str]]) -> object:
        for names in files.values() if isinstance(files, dict) else [files]:
            if not names or not all(name.strip("/") for name in names):
                raise ValueError("it must name a file")
        return files

    @field_validator("between", mode="before")
    @classmethod
    def _two_types(cls, between: object) -> object:
        if not isinstance(between, list | tuple) or len(between) != 2:
            raise ValueError("it must be two node types, as in [account, device]")
        return between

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


GROUPS = {"nodes": "node_types", "edges": "relations"}  # The keys that name several such tables.


class TableName(NamedTuple):
    kind: str  # One of TABLES.
    own: str = ""  # The name of its node type or relation, if it has one.

    def __str__(self) -> str:
        return f"{GROUPS[self.kind]}.{self.own}" if self.own else self.kind

    def saying(self, keys: str) -> str:
        """The line of dataset.yaml that gives the table these keys."""
        if self.own:
            return f"`{GROUPS[self.kind]}: {{{self.own}: {{{keys}}}}}`"
        return f"`{self.kind}: {{{keys}}}`"


class Description(Settings):
    folder: str = Field(
        default=".", description="The folder of the files: a path relative to this file, or a URL."
    )
    layout: Literal["tables", "fixed"] = Field(
        default="tables",
        description="How the files are laid out: as `tables`, or in a `fixed` layout such as "
        "OGB's or Zarr.",
    )
    nodes: TableSpec | None = _key("The table that lists the nodes.")
    edges: TableSpec | None = _key("The table with a row for each edge.")
    features: TableSpec | None = _key("A separate table of features.")
    labels: TableSpec | None = _key("A separate table of labels.")
    split: TableSpec | None = _key("A separate table of splits.")
    node_types: dict[str, TableSpec] | None = _key(
        "A table for each node type, used in place of `nodes`."
    )
    relations: dict[str, TableSpec] | None = _key(
        "A table for each relation, used in place of `edges`."
    )

    task: Literal["multiclass", "multilabel", "regression"] | None = _key(
        "Whether a node has one class, several, or a number."
    )
    positive: str | None = _key(
        "Which of two classes is the positive one, whose probability is predicted."
    )
    unlabelled: Names | None = _key("The labels that mean that a node has none.")
    label_separator: str | None = _key(
        "The text that separates several labels of one node.", min_length=1
    )
    labels_as_written: bool = Field(
        default=False, description="Whether to accept labels that look mistyped."
    )
    time_zone: str | None = _key("The zone of the times that are written without one.")
    settings: dict[str, Any] = Field(
        default_factory=dict,
        description="Pipeline settings for this dataset, as --set would give them.",
    )

    _file: str = PrivateAttr("dataset.yaml")
    _lines: dict[str, int] = PrivateAttr(default_factory=dict)  # Of each key, as in `nodes.id`.

    @property
    def tables(self) -> dict[TableName, TableSpec | None]:
        """Every table that it may have. With None, a file of the usual name is looked for."""
        tables: dict[TableName, TableSpec | None] = {}
        for kind in TABLES:
            if kind in GROUPS and (group := getattr(self, GROUPS[kind])):
                tables |= {TableName(kind, own): spec for own, spec in group.items()}
            else:
                tables[TableName(kind)] = getattr(self, kind)
        return tables

    @property
    def has_timed_labels(self) -> bool:
        labels = self.labels or TableSpec()
        return labels.time not in (None, NONE) and labels.files != [NONE]

    def where(self, key: str) -> str:
        """The file, and the line of this key or else of the one that it belongs under."""
        while key and key not in self._lines:
            key = key.rpartition(".")[0]
        return f"{self._file}, line {self._lines[key]}" if key else self._file

    def error(self, key: str, problem: str) -> InputError:
        return InputError(f"{self.where(key)}: {key} {problem}")


# The keys that only some tables have.
FEATURE_KEYS = {"features", "vectors", "categorical", "text", "dates", "day_first"}
TIME_KEYS = {"time", "time_format", "day_first", "day_end"}
COLUMN_KEYS = {
    "nodes": {"id", "label", "split", "ignore", *FEATURE_KEYS},
    "edges": {
        *("source", "target", "between", "weight", "features", "ignore"),
        *("bipartite", "first_id", "whole_ids", "directed_statistics", *TIME_KEYS),
    },
    "features": {"id", "node_type", "ignore", *FEATURE_KEYS},
    "labels": {"id", "node_type", "label", "split", "ignore", *TIME_KEYS},
    "split": {"id", "node_type", "split", "ignore"},
}
TABLES = tuple(COLUMN_KEYS)


def table_keys(table: str) -> list[str]:
    foreign = set().union(*COLUMN_KEYS.values()) - COLUMN_KEYS[table]
    return [key for key in TableSpec.model_fields if key not in foreign]


def read_description(file: Bytes) -> Description:
    if file.size > MAX_DESCRIPTION_BYTES:
        raise InputError(f"{file.name} is over 16 MiB, the limit.")
    text = bytes(file.read(0, file.size))
    content, located = parse_yaml(text, file.name, as_text=True), Description()
    located._file, located._lines = file.name, key_lines(text, file.name)
    _check_keys(located, content, "", Description.model_fields)
    for kind in TABLES:
        if kind in content:
            content[kind] = _table(located, TableName(kind), content[kind])
        if kind in GROUPS and isinstance(group := content.get(GROUPS[kind]), dict):
            group |= {own: _table(located, TableName(kind, own), group[own]) for own in group}
    try:
        description = Description.model_validate(content)
    except ValidationError as error:
        problem = error.errors()[0]
        depth = 3 if problem["loc"][0] in GROUPS.values() else 2
        key = ".".join(map(str, problem["loc"][:depth]))
        raise located.error(key, f"is not valid{reason_of(error)}") from error
    description._file, description._lines = located._file, located._lines
    _check_groups(description)
    return description


def _check_keys(
    located: Description, given: Iterable[str], prefix: str, known: Iterable[str]
) -> None:
    for key in (f"{prefix}{key}" for key in given):
        try:
            check_known(key, [prefix + each for each in known], "key")
        except InputError as error:
            raise InputError(f"{located.where(key)}: {error}") from error


def _table(located: Description, name: TableName, given: Any) -> Any:
    """Checks a table's keys, and expands the short form that gives only its files."""
    if name.own and name.kind == "nodes" and given in ("", "~", "null"):
        return {}
    if not isinstance(given, Mapping):
        return {"files": given}
    if name.kind == "split" and "train" in given:
        of_type = {key: given[key] for key in given.keys() & {"node_type"}}
        return {"files": {key: given[key] for key in given if key not in of_type}, **of_type}
    for key in sorted(given.keys() & TableSpec.model_fields.keys() - {*table_keys(name.kind)}):
        raise located.error(f"{name}.{key}", f"is not a key of a table of {name.kind}.")
    _check_keys(located, given, f"{name}.", table_keys(name.kind))
    return given


def _check_groups(description: Description) -> None:
    """That the node types and the relations fit together."""
    for kind, key in GROUPS.items():
        if (group := getattr(description, key)) is None:
            continue
        if getattr(description, kind) is not None:
            raise description.error(key, f"takes the place of `{kind}`. Give only one of them.")
        if not 1 <= len(group) <= MAX_TYPES_OR_RELATIONS or not all(map(str.strip, group)):
            raise description.error(key, f"must have 1 to {MAX_TYPES_OR_RELATIONS} names.")

    types = list(description.node_types or ())
    known = f"The node types are {some([*map(show, types)])}." if types else "Add `node_types`."
    for name, stated in description.tables.items():
        spec = stated or TableSpec()
        for key, named in (
            ("between", spec.between or ()),
            ("node_type", filter(None, [spec.node_type])),
        ):
            for each in (each for each in named if each not in types):
                raise description.error(
                    f"{name}.{key}", f"has the unknown type {show(each)}. {known}"
                )
        if name.kind == "edges" and len(types) > 1 and spec.between is None:
            raise description.error(
                str(name), f"needs `between: [TYPE, TYPE]`, for its source and its target. {known}"
            )
        if name.kind == "labels" and spec.split is not None and spec.time in (None, NONE):
            raise description.error(
                "labels.split", "is a key only of labels that have `time`. Name a `split` table."
            )
        if name.own and spec.files is None and (name.kind == "edges" or spec.model_fields_set):
            raise description.error(str(name), "needs `files`.")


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
