"""dataset.yaml: a dataset's files, dialects and columns. A key that is None is to be inferred."""

import codecs
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, ValidationError, field_validator

from hopmill.errors import InputError
from hopmill.settings import Settings, check_known, parse_yaml
from pipeline.sources.archives import Bytes

MAX_DESCRIPTION_BYTES = 1 << 24
NONE = "none"
SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "whitespace": " ", "space": " "}

# One name or several.
Names = Annotated[list[str], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)]

Quotes = Literal["doubled", "backslash", "none"]
Mark = Literal[".", ",", "none"]  # With none, both 1,234 and 1.234 are ambiguous.


class TableSpec(Settings):
    """A column is given by its name or its position, from 0, or from the end if negative."""

    # For a split, each split's name may stand for the files that list its nodes.
    files: Names | dict[str, Names] | None = None
    id: str | None = None
    source: str | None = None
    target: str | None = None
    label: Names | None = None
    split: Names | None = None
    features: Names | None = None
    vectors: dict[str, Annotated[int, Field(ge=1)]] | None = None  # Those features' lengths.
    ignore: Names = Field(default_factory=list)
    bipartite: bool | None = None  # Sources and targets are numbered apart.
    first_id: int | None = Field(default=None, ge=0, lt=2**62)  # Where nodes have no ids.
    whole_ids: bool | None = None  # Every endpoint is a whole number, so 7.0 is 7.

    separator: str | None = None
    header: bool | None = None
    skip_lines: int = Field(default=0, ge=0, le=1000)
    header_line: int | None = Field(default=None, ge=1)  # In the first file.
    row_names: bool | None = None  # Each row starts with a field that the header does not name.
    comments: bool | Literal["spaced"] | None = None  # With spaced, `# a` is one, and `#a` unclear.
    quotes: Quotes | None = None
    decimal: Mark | None = None
    decimal_commas: Names | None = None  # The columns that have them, if not all do.
    thousands: bool | None = None  # The mark that is not the decimal one separates them.
    encoding: str | None = None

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
    folder: str = "."
    layout: Literal["tables", "fixed"] = "tables"  # Fixed: one whose files speak for themselves.
    nodes: TableSpec | None = None
    edges: TableSpec | None = None
    features: TableSpec | None = None
    labels: TableSpec | None = None
    split: TableSpec | None = None

    task: Literal["multiclass", "multilabel"] | None = None
    positive: str | None = None
    unlabelled: Names | None = None
    label_separator: str | None = Field(default=None, min_length=1)
    labels_as_written: bool = False
    settings: dict[str, Any] = Field(default_factory=dict)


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
    if not isinstance(given, Mapping) or (name == "split" and "train" in given):
        return {"files": given}
    known = [f"{name}.{key}" for key in table_keys(name)]
    for key in given:
        check_known(f"{name}.{key}", known, "key")
    return given
