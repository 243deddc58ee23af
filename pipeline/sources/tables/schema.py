"""The result of inference: the open tables, and what each of their columns is for."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

from hopmill.errors import InputError
from hopmill.wording import show, some
from pipeline.sources.base import GraphShape
from pipeline.sources.tables.description import NONE, TableSpec
from pipeline.sources.tables.names import plain, role_name
from pipeline.sources.tables.numbers import NumberColumn
from pipeline.sources.tables.sample import Sample
from pipeline.sources.tables.table import FileTable

# The keys of `TableSpec` that give a column a use. To add a kind of column, add its key here.
ROLES = ("id", "source", "target", "label", "split", "features")
GUESSED_EDGES_PER_NODE = 10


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
