"""`pipeline inspect`: the schema that a run would follow, as a dataset.yaml."""

import math
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

import yaml

from hopmill.layout import is_url
from hopmill.wording import show
from pipeline.dataset import Dataset
from pipeline.sources.tables.description import GROUPS, NONE, TABLES, table_keys
from pipeline.sources.tables.schema import FEATURE_ROLES, ROLES, Columns
from pipeline.sources.tables.source import TableSource

SHOWN_VALUES = 3
SHOWN_FILES = 20
SEPARATOR_WORDS = {"\t": "tab", " ": "whitespace"}
# These take every label to find, so a run settles them, and says how.
OF_ALL_LABELS = {
    "task": "multiclass or multilabel; regression must be given",
    "positive": "the class that a probability is of, where there are two",
    "unlabelled": "the labels that mean that there is none",
    "label_separator": "what joins several labels of one node",
}


def inspect(argument: str, root: Path, name: str | None) -> str:
    source = Dataset(argument, root, name).require_source()
    given = source.description.settings if isinstance(source, TableSource) else source.settings
    settings = {"settings": dict(given)} if given else {}
    if not isinstance(source, TableSource):
        shape = source.shape
        return (
            f"# {shape.nodes:,} nodes, {shape.edges:,} edges and {shape.features:,} features, in a "
            "layout that leaves nothing to infer.\n" + _block({"layout": "fixed"} | settings)
        )
    lines = ["# Save this as dataset.yaml beside the files, and edit what is wrong."]
    if source.description.folder != ".":
        folder = source.name if is_url(source.name) else str(Path(source.name).resolve())
        lines.append(f"folder: {_inline(folder)}")
    tables = {columns.name: columns for columns in source.schema.tables}
    for kind, group in groupby(source.description.tables, lambda name: name.kind):
        names = list(group)
        lines += ["", f"{GROUPS[kind]}:"] if names[0].own else [""]
        for table in names:
            key, absent = (_inline(table.own), "{}") if table.own else (kind, NONE)
            its = [f"{key}:", *_table(tables[table])] if table in tables else [f"{key}: {absent}"]
            lines += [f"  {line}" if table.own else line for line in its]
    stated = source.description.model_dump(
        exclude={"folder", "settings", *TABLES, *GROUPS.values()}, exclude_defaults=True
    )
    if source.schema.types[0].giving("label") and stated.get("task") != "regression":
        lines += ["", "# A run finds these from all the labels, unless they are given."]
        lines += [f"# {key}: {what}" for key, what in OF_ALL_LABELS.items() if key not in stated]
    return "\n".join([*lines, *([_block(stated | settings)] if stated or settings else [])])


def _table(columns: Columns) -> Iterator[str]:
    spec, parts = columns.spec, columns.table.parts
    columns.sample.load(range(len(columns.table.names)))
    files = spec.files[0] if isinstance(spec.files, list) and len(spec.files) == 1 else spec.files
    about = "" if columns.sample.is_whole else "about "
    rows = columns.sample.rows if columns.sample.is_whole else columns.table.estimated_rows
    yield f"  files: {_inline(files)}  # {about}{rows:,} rows"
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
