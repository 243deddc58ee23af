"""A user's table of edges, as rows of node numbers with their values, weights and times."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from hopmill.columns import count_name, statistic_names
from hopmill.errors import InputError
from hopmill.wording import show
from pipeline.kernels.ids import ABSENT
from pipeline.sources.base import LATER_EDGE, NO_EDGE, RawRelation, RowError
from pipeline.sources.tables.cells import ADVICE, are_missing
from pipeline.sources.tables.numbers import NumberColumn, NumberReader
from pipeline.sources.tables.pieces import Piece
from pipeline.sources.tables.schema import EdgeTable
from pipeline.stages.geometry import index_dtype_for
from pipeline.stages.ingest.columns import ColumnTable, by_pieces
from pipeline.stages.ingest.nodes import Nodes, endpoints
from pipeline.stages.ingest.signs import unknown_endpoint_advice
from pipeline.stages.ingest.timing import Timing

LARGEST_WEIGHT = float(np.finfo(np.float32).max)


def taken_values(
    edges: EdgeTable, is_wanted: Callable[[str], bool], counts_pairs: bool
) -> tuple[bool, list[NumberColumn]]:
    """Whether nodes get statistics of this table, and of which of its columns.

    `is_wanted` is asked of the features' names. `counts_pairs` says whether a plain list of pairs
    gives its counts, as a named relation always does.
    """
    numbers = edges.columns.numbers("features")
    values = [c for c in numbers if is_wanted(statistic_names(edges.name, "in", c.name)[0])]
    is_counted = (counts_pairs or bool(edges.columns.name.own)) and is_wanted(
        count_name(edges.name, "in")
    )
    return is_counted or bool(values), values


@dataclass
class EdgeReader:
    edges: EdgeTable
    types: Sequence[Nodes]  # All of the graph's.
    may_drop: bool
    timing: Timing

    def relation(self, is_wanted: Callable[[str], bool], counts_pairs: bool) -> RawRelation:
        edges, table = self.edges, self.edges.columns.table
        has_statistics, values = taken_values(edges, is_wanted, counts_pairs)
        weights = edges.columns.numbers("weight")
        numbers = list({column.index: column for column in (*values, *weights)}.values())
        self._readers = [NumberReader([column]) for column in numbers]
        self._indices = [*edges.columns.ends, *(column.index for column in numbers)]
        self._weight = self._indices.index(weights[0].index, 2) if weights else None
        self._time, self._is_timed = self.timing.reader(edges.columns), self.timing.stores(edges)
        width, nodes = len(self._indices) + self._is_timed, sum(each.count for each in self.types)
        self._indices += edges.columns.find("time")
        dtype = "float64" if width > 2 else index_dtype_for(nodes)
        fill = by_pieces(table, self._indices, self._read_piece)
        return RawRelation(
            edges.name,
            table.rows,
            edges.between,
            has_statistics and not self._is_timed,
            tuple(column.name for column in values),
            edges.weighted_by,
            self._is_timed,
            self._has_direction,
            table=ColumnTable(table, self._indices, width, fill, dtype),
            weight=self._weight,
            has_empty_keys=edges.reads_keys,
            has_later_rows=self.timing.cuts(edges.columns),
        )

    @property
    def _has_direction(self) -> bool | None:
        """The ends of a key, or of an edge between two kinds of node, cannot be swapped."""
        spec = self.edges.columns.spec
        if spec.directed_statistics is None and (self.edges.reads_keys or spec.bipartite):
            return True
        return spec.directed_statistics

    def _read_piece(self, rows: Piece, out: NDArray[Any]) -> None:
        """An end that is no node is ABSENT, if such edges may be dropped."""
        cells, ends = rows.columns(self._indices), [self.types[at] for at in self.edges.between]
        ids = endpoints(self.edges.columns, rows, cells[:2])
        found = [nodes.find(each) for nodes, each in zip(ends, ids, strict=True)]
        is_absent, is_edge = np.array([each == ABSENT for each in found]), np.ones(len(rows), bool)
        if self.edges.reads_keys:
            is_edge = ~(is_absent & [are_missing(each) for each in ids]).any(axis=0)
        if self._time:
            times = self._time.read(rows, cells[-1], is_edge)
            is_later = self.timing.are_later(times)
            is_edge &= ~is_later
            if self._is_timed:
                out[:, -1] = times
        if not self.may_drop and (is_unknown := is_absent & is_edge).any():
            row, end = divmod(int(is_unknown.T.argmax()), 2)
            id_ = ids[end][row].as_py()
            problem = f"{show(id_)} is not a node in {ends[end].origin}" if id_ else "is empty"
            raise InputError(
                f"{rows.place(row)}: the {('source', 'target')[end]} {problem}. "
                + unknown_endpoint_advice(self.edges.columns, ends, end)
            )
        for end, nodes in enumerate(ends):
            out[:, end] = found[end] + nodes.first * ~is_absent[end] if nodes.first else found[end]
        for place, reader in enumerate(self._readers, 2):
            self._read_numbers(
                rows, reader, cells[place], out[:, place : place + 1], place, is_edge
            )
        if self.edges.reads_keys:
            out[~is_edge, 0] = NO_EDGE
        if self._time:
            out[is_later, 0] = LATER_EDGE

    def _read_numbers(
        self,
        rows: Piece,
        reader: NumberReader,
        cells: pa.Array,
        out: NDArray[Any],
        place: int,
        is_edge: NDArray[np.bool_],
    ) -> None:
        key = f"{self.edges.columns.name}.weight"
        try:
            reader.convert(rows, [cells], out)
        except RowError as error:
            if place != self._weight:
                raise
            raise InputError(
                f"{error.problem}, and {key} names that column. Mend it, or leave that key out of "
                "dataset.yaml."
            ) from error
        values = out[:, 0]
        is_wrong = (
            ~((values >= 0) & (values <= LARGEST_WEIGHT))
            if place == self._weight
            else np.isinf(values)
        )
        if (is_wrong := is_wrong & is_edge).any():
            value = values[row := int(is_wrong.argmax())]
            where = f"{rows.place(row)}, column {show(reader.names[0])}"
            if place != self._weight:
                raise InputError(f"{where}: the value is {value}. {ADVICE}")
            raise InputError(
                f"{where}: the weight is {'empty' if np.isnan(value) else f'{value:g}'}, and must "
                f"be from 0 to {LARGEST_WEIGHT:.0e}. Leave {key} out of dataset.yaml: the column "
                "still gives each node its statistics."
            )
