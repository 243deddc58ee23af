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
from pipeline.sources.tables.cells import MISSING, is_number, is_text
from pipeline.sources.tables.description import NONE, TableSpec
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
ROLES = ("id", "source", "target", "label", "split", "features")
GUESSED_EDGES_PER_NODE = 10


class Sample:
    """A table's first rows, which are all that inference sees. A column is read when asked for."""

    def __init__(self, table: FileTable) -> None:
        self._table, self.first_place = table, table.name
        self._types = table.first.types if isinstance(table.first, ParquetFile) else {}
        self._cells = Shared(dict[int, pa.Array])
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

    def __init__(self, key: str, spec: TableSpec, table: FileTable) -> None:
        self.key, self.spec, self.table = key, spec, table  # The key is its name in dataset.yaml.
        self.sample = Sample(table)
        self._places: dict[str, list[int]] = {}
        for index, name in enumerate(table.names):
            self._places.setdefault(name, []).append(index)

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
        used = {index for role in ROLES for index in self.find(role)}
        return [index for index in range(len(self.table.names)) if index not in used]

    def vector_lengths(self) -> dict[int, int]:
        return dict(zip(self.find("vectors"), (self.spec.vectors or {}).values(), strict=True))

    def numbers(self, key: str) -> list[NumberColumn]:
        spec, commas = self.spec, set(self.find("decimal_commas"))
        lengths = self.vector_lengths()
        return [
            NumberColumn(
                index,
                self.table.names[index] if self.table.has_header else f"x{rank}",
                lengths.get(index),
                "," if index in commas else spec.decimal or ".",
                bool(spec.thousands),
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
        advice = f" Say which in dataset.yaml, as in `{self.key}: {{{fix}}}`." if fix else ""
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
            raise self.error(f"{self.key}.{key} is {show(name)}, and {problem}.{advice}")
        return found


@dataclass(frozen=True)
class Schema:
    edges: Columns
    node_tables: list[Columns]  # The nodes, features, labels and split tables that there are.

    @property
    def tables(self) -> list[Columns]:
        return [*self.node_tables, self.edges]

    @property
    def nodes(self) -> Columns | None:
        """The table that lists the nodes. Without one, the edges do."""
        listing = (c for c in self.node_tables if c.key in ("nodes", "features") or c.id is None)
        return next(listing, None)

    def giving(self, role: str) -> Columns | None:
        return next((columns for columns in self.node_tables if columns.find(role)), None)

    def estimate_shape(self) -> GraphShape:
        edges, sample = self.edges.table.estimated_rows, self.edges.sample
        if self.nodes is not None:
            nodes = self.nodes.table.estimated_rows
        else:
            seen = {cell for end in self.edges.ends for cell in sample.texts(end)}
            nodes = max(len(seen), edges // GUESSED_EDGES_PER_NODE * (not sample.is_whole))
        if not nodes:
            raise InputError(f"{(self.nodes or self.edges).table.name} has no rows.")
        numbers = (each for columns in self.node_tables for each in columns.numbers("features"))
        features, labels = sum(each.length or 1 for each in numbers), self.giving("label")
        return GraphShape(nodes, edges, features, nodes, len(labels.find("label")) if labels else 1)
