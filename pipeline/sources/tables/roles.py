"""Which column of which table gives the ids, the endpoints, the labels, the split, the features."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import pyarrow as pa

from hopmill.errors import InputError
from hopmill.wording import show, some
from pipeline.sources.base import GraphShape
from pipeline.sources.tables import names as known
from pipeline.sources.tables.cells import id_cells
from pipeline.sources.tables.description import NONE, TableSpec
from pipeline.sources.tables.files import Part
from pipeline.sources.tables.header import Clues
from pipeline.sources.tables.names import plain
from pipeline.sources.tables.numbers import NumberColumn, is_text
from pipeline.sources.tables.table import FileTable

CONVENTIONAL_NAMES = {
    "nodes": (*known.ID, *known.LABEL, *known.SPLIT),
    "features": known.ID,
    "labels": (*known.ID, *known.LABEL),
    "split": (*known.ID, *known.SPLIT, *known.MASKS),
    "edges": (*known.SOURCE, *known.TARGET),
}
GUESSED_EDGES_PER_NODE = 10
BINARY = {"0", "1", "0.0", "1.0", "True", "False", ""}


@dataclass
class Columns:
    """One table, and what its columns are for."""

    key: str  # As dataset.yaml calls it.
    table: FileTable
    id: int | None = None  # Without one, row i is node i.
    ends: list[int] = field(default_factory=list)
    label: list[int] = field(default_factory=list)  # Several are a 0/1 column for each class.
    split: list[int] = field(default_factory=list)  # Several are a mask for each split.
    features: list[NumberColumn] = field(default_factory=list)

    @property
    def unused(self) -> list[int]:
        used = {self.id, *self.ends, *self.label, *self.split, *(c.index for c in self.features)}
        return [index for index in range(len(self.table.names)) if index not in used]

    def show(self, indices: Sequence[int]) -> str:
        names = [self.table.names[index] for index in indices]
        listed = some(list(map(show, names)) if self.table.has_header else names)
        return f"column{'s' * (len(names) > 1)} {listed} of {self.path}"

    @property
    def path(self) -> str:
        first, *more = self.table.parts
        return first.path + (f" and {len(more):,} more file{'s' * (len(more) > 1)}" if more else "")

    def named(self, names: Collection[str]) -> list[int]:
        return [index for index, name in enumerate(self.table.names) if plain(name) in names]

    def find(self, key: str, wanted: Sequence[str]) -> list[int]:
        """The columns that dataset.yaml gives under this key, by name or position."""
        names, found = self.table.names, []
        places = {name: index for index, name in enumerate(names)}
        for name in [] if list(wanted) == [NONE] else wanted:
            matches = [places[name]] if name in places else self.named([plain(name)])
            if re.fullmatch("-?[0-9]+", name) and name not in places:
                matches = [int(name) % len(names)] if -len(names) <= int(name) < len(names) else []
            if len(matches) != 1:
                advice = " If this export has none, say `label: none`." * (key == "label")
                raise self.error(
                    f"{self.key}.{key} is {show(name)}, and there is no such column.{advice}"
                )
            found += matches
        return found

    def one(self, key: str, names: Sequence[str]) -> list[int]:
        """As dataset.yaml gives it, or else the column with the first of these names."""
        if (given := getattr(self.table.spec, key)) is not None:
            return self.find(key, [given] if isinstance(given, str) else given)
        found = next(filter(None, (self.named([name]) for name in names)), [])
        if len(found) > 1:
            raise self.error(f"several columns could be the {key}.", f"{key}: NAME")
        return found

    def error(self, problem: str, fix: str | None = None) -> InputError:
        table = self.table
        has = some(list(map(show, table.names)), 12) if table.has_header else "no header"
        advice = f" Say which in dataset.yaml, as in `{self.key}: {{{fix}}}`." if fix else ""
        where = table.name if table.has_header or not table.sample else table.sample.place(0)
        return InputError(f"{where}: {problem} The table has {has}.{advice}")


@dataclass(frozen=True)
class Roles:
    edges: Columns
    nodes: Columns | None  # The table that lists the nodes. Without one, the edges do.
    node_tables: list[Columns]  # That one, and the others that have a row for a node.

    @property
    def labels(self) -> Columns | None:
        return next((columns for columns in self.node_tables if columns.label), None)

    @property
    def split(self) -> Columns | None:
        return next((columns for columns in self.node_tables if columns.split), None)

    @property
    def has_integer_ids(self) -> bool:
        """Whether the files' own types say so. In text, 007 and 7 are different ids."""
        columns = self.nodes or self.edges
        sample, indices = columns.table.sample, [*columns.ends, columns.id]
        kinds = (sample.column(i).type for i in indices if i is not None) if sample else ()
        return all(pa.types.is_integer(kind) and kind != pa.uint64() for kind in kinds)

    def estimate_shape(self) -> GraphShape:
        edges = self.edges.table.estimate_rows()
        if self.nodes is not None:
            nodes = self.nodes.table.estimate_rows()
        elif sample := self.edges.table.sample:
            seen = pa.concat_arrays([id_cells(sample, end) for end in self.edges.ends]).unique()
            nodes = max(len(seen), edges // GUESSED_EDGES_PER_NODE * (edges > len(sample)))
        else:
            nodes = 0
        features = sum(c.length or 1 for table in self.node_tables for c in table.features)
        label_columns = len(self.labels.label) if self.labels else 1
        if not nodes:
            raise InputError(f"{(self.nodes or self.edges).table.name} has no rows.")
        return GraphShape(nodes, edges, features, nodes, label_columns)


def assign_roles(tables: Mapping[str, tuple[TableSpec, list[Part]]]) -> Roles:
    node_tables: list[Columns] = []
    ids: list[str] = []
    for key in filter("edges".__ne__, tables):
        node_tables.append(columns := _open(key, *tables[key], ids))
        _assign(columns, tables.keys(), node_tables[0], ids)
        if not ids and columns.id is not None and (sample := columns.table.sample):
            ids = id_cells(sample, columns.id).to_pylist()
    listing = (c for c in node_tables if c.key in ("nodes", "features") or c.id is None)
    nodes = next(listing, None)
    edges = _open("edges", *tables["edges"], ids)
    edges.ends = _endpoints(edges)
    return Roles(edges, nodes, node_tables)


def _open(key: str, spec: TableSpec, parts: list[Part], ids: Collection[str]) -> Columns:
    given = [spec.id, spec.source, spec.target, *(spec.label or []), *(spec.split or [])]
    words = [name for name in given if name and not re.fullmatch(f"-?[0-9]+|{NONE}", name)]
    clues = Clues({*CONVENTIONAL_NAMES[key], *map(plain, words)}, key == "edges", set(ids))
    return Columns(key, FileTable(parts, spec, clues))


def _index_columns(columns: Columns) -> list[int]:
    """Those that pandas adds, and the empty one after a separator at the end of each line."""
    return [
        index
        for index, name in enumerate(columns.table.names)
        if known.INDEX.fullmatch(plain(name)) and not _is_fractional(_sample(columns, index))
    ]


def _endpoints(edges: Columns) -> list[int]:
    ends = edges.one("source", known.SOURCE) + edges.one("target", known.TARGET)
    others = [index for index in edges.unused if index not in _index_columns(edges)]
    fix = "source: COLUMN, target: COLUMN"
    if len(ends) == 1 and len(others) == 2 and ends[0] in others:
        rest = [index for index in others if index not in ends]
        return ends + rest if edges.one("source", known.SOURCE) else rest + ends
    if not ends and len(others) == 2:
        return others
    if not ends and len(others) > 2 and not edges.table.has_header:
        cells = _sample(edges, 0)
        if len(set(cells)) == len(cells) > 2 and all(map(str.isdecimal, cells)):
            raise edges.error("the first column could be sources, or count the rows.", fix)
        return [0, 1]
    if len(set(ends)) != 2:
        raise edges.error("two columns must give each edge's source and target.", fix)
    return ends


def _assign(columns: Columns, has_tables: Collection[str], first: Columns, ids: list[str]) -> None:
    """`ids` are some of those in `first`, the table that came before any other."""
    key, table = columns.key, columns.table
    named_label = columns.one("label", known.LABEL)
    named_split = columns.one("split", known.SPLIT)
    if table.spec.split is None and not named_split:
        named_split = columns.named(known.MASKS)
    # Never features, even where another table gives the labels and the split.
    reserved = {*named_label, *named_split, *columns.find("ignore", table.spec.ignore)}
    reserved |= {*columns.named((*known.LABEL, *known.SPLIT, *known.MASKS))}
    index_columns = _index_columns(columns)
    free = sorted(set(range(len(table.names))) - reserved - set(index_columns))
    if key in ("labels", "split"):  # A folder's name is one of those only if it says so.
        free = [index for index in free if index < table.stored_columns]

    columns.id = _id_column(columns, free, index_columns, bool(named_label or named_split))
    if columns.id in index_columns and table.spec.id is None and first is not columns:
        columns.id = _index_as_id(columns, first, ids)
    table.keeps_empty_rows = columns.id is None
    free = [index for index in free if index != columns.id]
    if key == "labels":
        columns.label = named_label or free
    elif key == "split":
        columns.split = named_split or free
    else:
        main = "nodes" if "nodes" in has_tables else "features"
        for name, other, found in (
            ("label", "labels", named_label),
            ("split", "split", named_split),
        ):
            if key == main and other not in has_tables:
                setattr(columns, name, found)
            elif getattr(table.spec, name) not in (None, [NONE]):
                raise columns.error(f"{key}.{name} is given, and there is also a {other} table.")
        columns.features = _features(columns, free)
    if key in ("labels", "split") and not (columns.label or columns.split):
        raise columns.error(f"no column is left for the {key}.")
    is_masks = all(plain(table.names[index]) in known.MASKS for index in columns.split)
    if len(columns.split) > 1 and not is_masks:
        raise columns.error("several columns could be the split.", "split: COLUMN")


def _id_column(
    columns: Columns, free: list[int], index_columns: list[int], has_named: bool
) -> int | None:
    key, table = columns.key, columns.table
    if (found := columns.one("id", known.ID)) or table.spec.id is not None:
        return found[0] if found else None
    fix = "id: COLUMN"
    if key == "nodes" and not table.has_header and not table.is_array:
        raise columns.error("which columns are the id and the label?", "id: 0, label: -1")
    is_pair = key in ("labels", "split") and len(free) == 2 - has_named and not table.is_array
    if is_pair and (key == "split" or has_named or not set(_sample(columns, free[0])) <= BINARY):
        return free[0]
    filled = [index for index in index_columns if any(_sample(columns, index))]
    if free and not table.is_array and _could_be_ids(columns, free[0]):
        raise columns.error(
            f"{columns.show(free[:1])} could be ids. If not, and row i is node i, say `id: none`.",
            fix,
        )
    if filled:
        return filled[0]
    if key == "nodes" and not table.is_array:
        raise columns.error("no column is named id. If row i is node i, say `id: none`.", fix)
    return None


def _could_be_ids(columns: Columns, index: int) -> bool:
    cells = _sample(columns, index)
    return len(set(cells)) == len(cells) > 2 and not _is_fractional(cells)


def _is_fractional(cells: list[str]) -> bool:
    return any(re.fullmatch(r"[-+]?\d*[.,]\d*(e[-+]?\d+)?", cell, re.I) for cell in cells)


def _index_as_id(columns: Columns, first: Columns, ids: list[str]) -> int | None:
    """A pandas index may hold the ids, or only say where each row was in some data frame."""
    assert columns.id is not None
    cells = _sample(columns, columns.id)
    shared = min(len(cells), len(ids))
    is_index_too = first.id is None or first.id in _index_columns(first)
    if is_index_too or cells[:shared] == ids[:shared] or not all(map(str.isdecimal, cells)):
        return columns.id
    if not any(map(str.isdecimal, ids)):
        return None
    raise columns.error(
        "the index could hold ids, or number the rows. If row i is node i, say `id: none`.",
        f"id: {columns.id}",
    )


def _sample(columns: Columns, index: int) -> list[str]:
    cells = columns.table.sample.column(index)[:1000].to_pylist() if columns.table.sample else []
    return ["" if cell is None else str(cell) for cell in cells]


def _features(columns: Columns, free: list[int]) -> list[NumberColumn]:
    table, given = columns.table, columns.table.spec.features
    if (sample := table.sample) is None:
        return []
    chosen = free if given is None else columns.find("features", given)
    if leaked := sorted({*chosen} & {*columns.label, *columns.split}):
        raise columns.error(f"{columns.show(leaked)} cannot also be a feature.")
    features: list[NumberColumn] = []
    is_whole = len(sample) >= table.estimate_rows()
    for index in chosen:
        name = table.names[index] if table.has_header else f"x{len(features)}"
        cells = sample.column(index)
        feature = NumberColumn.of(index, name, cells, table.separator is None)
        if is_whole and is_text(cells.type) and not any(cells.unique().to_pylist()):
            feature = None
        if feature is None and given is not None:
            feature = NumberColumn(index, name)  # Reading it will say what is no number.
        features += filter(None, [feature])
    if repeated := [name for name, n in Counter(c.name for c in features).items() if n > 1]:
        raise columns.error(f"two columns are named {show(repeated[0])}. Rename one.")
    return features
