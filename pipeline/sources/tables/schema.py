"""The open tables, a sample of each for inference, and what it finds their columns to be for."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

import pyarrow as pa
import pyarrow.compute as pc

from hopmill.errors import InputError
from hopmill.wording import show, some
from pipeline.engine.shared import Shared
from pipeline.sources.base import GraphShape
from pipeline.sources.clock import Clock
from pipeline.sources.tables.cells import MISSING, WHOLE_ID, is_missing, is_number, is_text
from pipeline.sources.tables.description import NONE, TableName, TableSpec
from pipeline.sources.tables.names import plain, role_name
from pipeline.sources.tables.numbers import NumberColumn
from pipeline.sources.tables.parquet import ParquetFile
from pipeline.sources.tables.table import FileTable

SAMPLE_BYTES = 1 << 19
SAMPLE_FILES = 8
SAMPLE_ROWS = 4096
PARQUET_COLUMNS_AT_ONCE = 32  # Each holds a page while it is read.
MAX_SEARCHED_CELLS = 1 << 20  # How far to look for a value in columns that are empty in the sample.
NO_VALUES = pa.array([*MISSING, "[]", None])

# The keys of `TableSpec` that give a column a use. To add a kind of column, add its key here.
FEATURE_ROLES = ("features", "dates", "categorical", "text")
ROLES = ("id", "source", "target", "weight", "time", "label", "split", *FEATURE_ROLES)
GUESSED_EDGES_PER_NODE = 10


class Sample:
    """A table's first rows, which are all that inference sees. A column is read when asked for."""

    def __init__(self, table: FileTable) -> None:
        self._table, self.first_place = table, table.name
        self._types = table.first.types if isinstance(table.first, ParquetFile) else {}
        self._cells, self._values = Shared(dict[int, pa.Array]), Shared(dict[int, pa.Array])
        self.rows, self.is_whole = self._read([0])

    def load(self, indices: Sequence[int]) -> None:
        loaded = self._cells.get()
        new = [index for index in indices if index not in loaded]
        step = PARQUET_COLUMNS_AT_ONCE if self._types else max(len(new), 1)
        for start in range(0, len(new), step):
            self._read(new[start : start + step])

    def cells(self, index: int) -> pa.Array:
        self.load([index])
        return self._cells.get()[index]

    def texts(self, index: int, most: int = SAMPLE_ROWS) -> list[str]:
        if pa.types.is_temporal((cells := self.cells(index)[:most]).type):
            cells = cells.cast(pa.string())  # Python's own times have a narrower range.
        return ["" if cell is None else str(cell) for cell in cells.to_pylist()]

    def values(self, indices: Sequence[int]) -> dict[int, pa.Array]:
        """Each column's cells that are not empty. If the sample has none, later rows are searched.

        A Parquet column of numbers is not read: its array has the type and no cells. A column that
        is empty to the table's end gets the type null.
        """
        known = self._values.get()
        known |= self._find_values([index for index in indices if index not in known])
        return {index: known[index] for index in indices}

    def _find_values(self, indices: Sequence[int]) -> dict[int, pa.Array]:
        typed = {at: pa.nulls(0, kind) for at, kind in self._types.items() if is_number(kind)}
        self.load(untyped := [index for index in indices if index not in typed])
        found = {at: typed[at] if at in typed else _filled(self.cells(at)) for at in indices}
        empty = [index for index in untyped if not len(found[index])]
        searched = 0
        for rows in self._table.pieces(empty, is_sample=True) if empty else ():
            found |= zip(empty, map(_filled, rows.columns(empty)), strict=True)
            empty = [index for index in empty if not len(found[index])]
            if not empty or (searched := searched + len(rows) * len(empty)) > MAX_SEARCHED_CELLS:
                break
        is_unseen = searched > MAX_SEARCHED_CELLS
        for index in empty:
            if is_text(found[index].type) or pa.types.is_null(found[index].type):
                found[index] = pa.nulls(0, pa.float64() if is_unseen else pa.null())
        return found

    def _read(self, indices: list[int]) -> tuple[int, bool]:
        """Returns the number of rows that were read, and whether that is all there are."""
        pieces, count, size_bytes, files, is_whole = [], 0, 0, set[str](), True
        for rows in self._table.pieces(indices, is_sample=True):
            if not count:
                self.first_place = rows.place(0)
            pieces.append((wanted := rows[: SAMPLE_ROWS - count]).columns(indices))
            count, size_bytes = count + len(wanted), size_bytes + wanted.content.nbytes
            files.add(rows.file)
            if size_bytes >= SAMPLE_BYTES or count >= SAMPLE_ROWS or len(files) > SAMPLE_FILES:
                is_whole = False
                break
        for index, *arrays in zip(indices, *pieces or [[pa.nulls(0)] * len(indices)], strict=True):
            # Files may differ in a column's type. The first file that has a value decides.
            kind = next((each for each in arrays if each.null_count < len(each)), arrays[0]).type
            cells = pa.concat_arrays([each for each in arrays if each.type == kind])
            self._cells.get()[index] = cells if _is_intact(cells) else cells.cast(pa.binary())
        return count, is_whole


def _is_intact(cells: pa.Array) -> bool:
    """Parquet's reader does not check that text is UTF-8."""
    try:
        cells.validate(full=is_text(cells.type))
    except pa.ArrowInvalid:
        return False
    return True


def _filled(cells: pa.Array) -> pa.Array:
    if not is_text(cells.type):
        return cells.drop_null()
    cells = cells.cast(pa.string())
    return cells.filter(pc.invert(pc.is_in(pc.ascii_lower(cells), NO_VALUES)))


class Columns:
    """One table, and what its columns are for."""

    def __init__(self, name: TableName, number: int, spec: TableSpec, table: FileTable) -> None:
        self.name, self.kind, self.spec, self.table = name, name.kind, spec, table
        # It names the table's units and arrays, which a user's own words must not.
        self.key = f"{name.kind}{number}" if name.own else name.kind
        self.sample = Sample(table)
        self.prefix = ""  # Of its features' names.
        self.keys: set[int] = set()  # The columns that relations read as their ends.
        self.truths: set[int] = set()  # Those of yes and no, in which another word is a gap.
        self._places: dict[str, list[int]] = {}
        for index, column in enumerate(table.names):
            self._places.setdefault(column, []).append(index)

    def find(self, key: str) -> list[int]:
        """The columns that the spec gives under this key, by name or position."""
        given = getattr(self.spec, key)  # It may be "", which is how pandas names its index.
        wanted = [given] if isinstance(given, str) else list(given or [])
        return [] if wanted == [NONE] else [at for name in wanted for at in self._find(key, name)]

    def update_spec(self, **keys: object) -> None:
        self.spec = self.spec.model_copy(update=keys)

    def reference(self, index: int) -> str:
        """How the spec can name this column: by its name if that is unique, else by position."""
        name, width = self.table.names[index], len(self.table.names)
        if self._places[name] == [index] and name != NONE:
            return name
        return str(index - width if str(index) in self._places else index)

    def named(self, names: Collection[str]) -> list[int]:
        return [index for index, name in enumerate(self._role_names) if name in names]

    @property
    def id(self) -> int | None:
        """The column of ids. Without one, row i is node i."""
        return next(iter(self.find("id")), None)

    @property
    def ends(self) -> list[int]:
        return self.find("source") + self.find("target")

    @property
    def unused(self) -> list[int]:
        used = self.keys | {index for role in ROLES for index in self.find(role)}
        return [index for index in range(len(self.table.names)) if index not in used]

    def vector_lengths(self) -> dict[int, int]:
        return dict(zip(self.find("vectors"), (self.spec.vectors or {}).values(), strict=True))

    def has_whole_ids(self, indices: Sequence[int]) -> bool:
        """Whether these columns' ids are all whole numbers, so that 7.0 is 7."""
        if self.spec.whole_ids is not None:
            return self.spec.whole_ids
        ids = (id_ for index in indices for id_ in self.sample.texts(index) if not is_missing(id_))
        return {bool(re.fullmatch(WHOLE_ID, id_)) for id_ in ids} == {True}

    @property
    def has_features(self) -> bool:
        return any(map(self.find, FEATURE_ROLES))

    def feature_name(self, index: int) -> str:
        """Of a column of dates, categories or text."""
        name = self.table.names[index]
        return self.prefix + (name if self.table.has_header else f"column{name}")

    def numbers(self, key: str) -> list[NumberColumn]:
        spec, commas = self.spec, set(self.find("decimal_commas"))
        if key == "dates":
            return [
                NumberColumn(
                    index, self.feature_name(index), is_date=True, day_first=spec.day_first
                )
                for index in self.find(key)
            ]
        lengths, prefix = self.vector_lengths(), self.prefix if key == "features" else ""
        return [
            NumberColumn(
                index,
                self.table.names[index] if self.table.has_header else f"x{rank}",
                lengths.get(index),
                "," if index in commas else spec.decimal or ".",
                bool(spec.thousands),
                prefix,
                is_truth=index in self.truths,
            )
            for rank, index in enumerate(self.find(key))
        ]

    @property
    def path(self) -> str:
        first, *more = self.table.parts
        return first.path + (f" and {len(more):,} more file{'s' * (len(more) > 1)}" if more else "")

    def show(self, indices: Sequence[int]) -> str:
        names = [self.table.names[index] for index in indices]
        listed = some(list(map(show, names)) if self.table.has_header else names)
        return f"column{'s' * (len(names) > 1)} {listed} of {self.path}"

    def error(self, problem: str, fix: str | None = None) -> InputError:
        table = self.table
        has = some(list(map(show, table.names)), 12) if table.has_header else "no header"
        advice = f" Say which in dataset.yaml, as in {self.name.saying(fix)}." if fix else ""
        where = table.name if table.has_header else self.sample.first_place
        return InputError(f"{where}: {problem} The table has {has}.{advice}")

    @cached_property
    def _role_names(self) -> list[str]:
        return list(map(role_name, self.table.names))

    def _find(self, key: str, name: str) -> list[int]:
        names, found = self.table.names, self._places.get(name)
        if found is None and re.fullmatch("-?[0-9]+", name):
            found = [int(name) % len(names)] if -len(names) <= int(name) < len(names) else []
        elif found is None:
            found = [index for index, other in enumerate(names) if plain(other) == plain(name)]
        if not found and key in ("features", "ignore"):  # A struct stands for all its fields.
            found = [index for index, other in enumerate(names) if other.startswith(f"{name}.")]
            if found:
                return found
        if len(found) != 1:
            advice = " If this export has none, say `label: none`." * (key == "label")
            problem = f"there {'are several such columns' if found else 'is no such column'}"
            raise self.error(f"{self.name}.{key} is {show(name)}, and {problem}.{advice}")
        return found


@dataclass(frozen=True)
class NodeType:
    name: str  # Empty if the graph names no types.
    tables: list[Columns]  # The nodes, features, labels and split tables that it has.

    @property
    def listing(self) -> Columns | None:
        """The table that lists the nodes. Without one, the edges do."""
        listing = (c for c in self.tables if c.kind in ("nodes", "features") or c.id is None)
        return next(listing, None)

    def giving(self, role: str) -> Columns | None:
        return next((columns for columns in self.tables if columns.find(role)), None)


@dataclass(frozen=True)
class EdgeTable:
    columns: Columns
    between: tuple[int, int]  # The places of its ends' types in the schema.
    reads_keys: bool  # Its table is a node table, in which an empty key gives no edge.

    @property
    def name(self) -> str:
        return self.columns.name.own or "edges"

    @property
    def weighted_by(self) -> str | None:
        return next((self.columns.table.names[at] for at in self.columns.find("weight")), None)


@dataclass(frozen=True)
class Schema:
    types: list[NodeType]  # The first is the one that is predicted, and has any labels.
    relations: list[EdgeTable]
    clock: Clock | None = None  # If any table has times.

    @property
    def node_tables(self) -> list[Columns]:
        return [columns for each in self.types for columns in each.tables]

    @property
    def tables(self) -> list[Columns]:
        return [*self.node_tables, *(relation.columns for relation in self.relations)]

    @property
    def has_features(self) -> bool:
        return any(columns.has_features for columns in self.node_tables)

    def ends_at(self, node_type: int) -> list[tuple[EdgeTable, list[int]]]:
        """The relations that have this type, each with which of its ends do: 0, 1 or both."""
        return [
            (relation, ends)
            for relation in self.relations
            if (ends := [end for end in (0, 1) if relation.between[end] == node_type])
        ]

    def first_id(self, node_type: int) -> int:
        return max(
            (each.columns.spec.first_id or 0 for each, _ in self.ends_at(node_type)), default=0
        )

    def estimate_nodes(self, node_type: int) -> int:
        if (listing := self.types[node_type].listing) is not None:
            return listing.table.estimated_rows
        seen, guess = set[str](), 0
        for relation, ends in self.ends_at(node_type):
            edges = relation.columns
            ids = {cell for end in ends for cell in edges.sample.texts(edges.ends[end])}
            seen |= ids
            if not edges.sample.is_whole:
                # Keys are taken to repeat as often as they do in the sample.
                per_node = (
                    edges.sample.rows / len(ids) if relation.reads_keys else GUESSED_EDGES_PER_NODE
                )
                guess = max(guess, int(edges.table.estimated_rows / per_node))
        return max(len(seen), guess)

    def estimate_shape(self) -> GraphShape:
        """Its features are only the numbers and dates."""
        edges = sum(relation.columns.table.estimated_rows for relation in self.relations)
        nodes, *others = map(self.estimate_nodes, range(len(self.types)))
        if not nodes:
            naming = [relation.columns for relation, _ in self.ends_at(0)] + self.types[0].tables
            raise InputError(f"{(self.types[0].listing or naming[0]).table.name} has no rows.")
        numbers = (c.numbers(key) for c in self.node_tables for key in ("features", "dates"))
        features = sum(column.length or 1 for columns in numbers for column in columns)
        labels = self.types[0].giving("label")
        label_columns = len(labels.find("label")) if labels else 1
        return GraphShape(nodes + sum(others), edges, features, nodes, label_columns, sum(others))
