"""`pipeline inspect`: the schema that a run would follow, as a dataset.yaml."""

import math
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

import yaml

from hopmill.layout import is_url
from hopmill.wording import counted, show, some
from pipeline.dataset import Dataset
from pipeline.sources.tables.description import GROUPS, NONE, TABLES, TableName, table_keys
from pipeline.sources.tables.schema import FEATURE_ROLES, ROLES, Columns, Schema
from pipeline.sources.tables.source import TableSource

SHOWN_VALUES = 3
SHOWN_FILES = 20
SEPARATOR_WORDS = {"\t": "tab", " ": "whitespace"}
ESTIMATE_DIGITS = 2
# The columns that each optional table would hold. A table of nodes can hold them instead.
SEPARATE_ROLES = {"features": FEATURE_ROLES, "labels": ("label",), "split": ("split",)}
LABEL_HINT = "to train a model, name the column to predict here"
# These take every label to find, so a run settles them, and says how.
OF_ALL_LABELS = {
    "task": "multiclass or multilabel; regression must be given",
    "positive": "of two classes, the one whose probability is predicted",
    "unlabelled": "the values that mean that a node has no label",
    "label_separator": "the text that separates several labels of one node",
}


def inspect(argument: str, root: Path, name: str | None) -> str:
    source = Dataset(argument, root, name).require_source()
    given = source.description.settings if isinstance(source, TableSource) else source.settings
    settings = {"settings": dict(given)} if given else {}
    if not isinstance(source, TableSource):
        shape = source.shape
        return (
            f"# {counted(shape.nodes, 'node')}, {counted(shape.edges, 'edge')} and "
            f"{counted(shape.features, 'feature')}, in a layout that leaves nothing to infer.\n"
            + _block({"layout": "fixed"} | settings)
        )
    lines = ["# Save this as dataset.yaml beside the files, and edit what is wrong."]
    if source.description.folder != ".":
        folder = source.name if is_url(source.name) else str(Path(source.name).resolve())
        lines.append(f"folder: {_inline(folder)}")
    tables = {columns.name: columns for columns in source.schema.tables}
    has_labels = source.schema.types[0].giving("label") is not None
    for kind, group in groupby(source.description.tables, lambda name: name.kind):
        names = list(group)
        lines += ["", f"{GROUPS[kind]}:"] if names[0].own else [""]
        for table in names:
            key = _inline(table.own) if table.own else kind
            if table in tables:
                its = [f"{key}:", *_table(tables[table], has_labels)]
            else:
                its = [f"{key}: {_absent(table, source.schema)}"]
            lines += [f"  {line}" if table.own else line for line in its]
    stated = source.description.model_dump(
        exclude={"folder", "settings", *TABLES, *GROUPS.values()}, exclude_defaults=True
    )
    if has_labels and stated.get("task") != "regression":
        lines += ["", "# `pipeline run` works these out from the labels, unless you set them."]
        lines += [f"# {key}: {what}" for key, what in OF_ALL_LABELS.items() if key not in stated]
    return "\n".join([*lines, *([_block(stated | settings)] if stated or settings else [])])


def _absent(table: TableName, schema: Schema) -> str:
    """The value of a table that has no files, with a comment on what that means."""
    if table.own:
        return "{}"
    if table.kind not in SEPARATE_ROLES:
        return f"{NONE}  # no table of {table.kind}"
    comment = f"no separate {table.kind} table"
    roles = SEPARATE_ROLES[table.kind]
    if holders := [c.path for c in schema.node_tables if any(map(c.find, roles))]:
        comment += f"; taken from {some([*map(show, holders)])} instead"
    return f"{NONE}  # {comment}"


def _row_count(columns: Columns) -> str:
    if columns.sample.is_whole:
        return counted(columns.sample.rows, "row")
    rows = columns.table.estimated_rows
    return f"about {counted(round(rows, ESTIMATE_DIGITS - len(str(rows))), 'row')}"


def _table(columns: Columns, has_labels: bool) -> Iterator[str]:
    """`has_labels` is whether any table of the dataset has them."""
    spec, parts = columns.spec, columns.table.parts
    columns.sample.load(range(len(columns.table.names)))
    files = spec.files[0] if isinstance(spec.files, list) and len(spec.files) == 1 else spec.files
    yield f"  files: {_inline(files)}  # {_row_count(columns)}"
    if [part.path for part in parts] != [files]:
        yield from (f"  #   {part.path!r}" for part in parts[:SHOWN_FILES])
        yield from [f"  #   and {len(parts) - SHOWN_FILES:,} more"] * (len(parts) > SHOWN_FILES)

    values = spec.model_dump(mode="json", include=set(table_keys(columns.kind)), exclude_none=True)
    if spec.separator:
        values |= {
            "encoding": spec.encoding,
            "separator": SEPARATOR_WORDS.get(spec.separator, spec.separator),
        }
    for key, value in values.items():
        if (
            key not in ("files", "ignore", *ROLES)
            and value not in (None, {})
            and (key, value) != ("skip_lines", 0)
        ):
            yield f"  {key}: {_inline(value)}"
    for role in (*filter(values.__contains__, ROLES), "ignore"):
        indices = columns.unused if role == "ignore" else columns.find(role)
        entries = [f"{_inline(columns.reference(at))}  # {_values(columns, at)}" for at in indices]
        if (role in (*FEATURE_ROLES, "ignore") and entries) or len(entries) > 1:
            yield from (f"  {role}:", *(f"    - {entry}" for entry in entries))
        elif role == "label" and not has_labels:
            yield f"  {role}: {NONE}  # {LABEL_HINT}"
        elif entries or role != "ignore":
            yield f"  {role}: {entries[0] if entries else NONE}"


def _values(columns: Columns, index: int) -> str:
    different = [text for text in dict.fromkeys(columns.sample.texts(index, 100)) if text]
    return ", ".join(show(text[:40]) for text in different[:SHOWN_VALUES]) or "empty"


def _inline(value: Any) -> str:
    """On one line, whatever is in it."""
    for style in (None, '"'):
        text = yaml.safe_dump(
            [value],
            default_style=style,
            default_flow_style=True,
            allow_unicode=True,
            width=math.inf,
            sort_keys=False,
        )
        if len(text.splitlines()) == 1:
            break
    return text.strip()[1:-1]


def _block(keys: dict[str, Any]) -> str:
    return yaml.safe_dump(keys, allow_unicode=True, sort_keys=False).rstrip()
