"""The nodes of a type that has no table: the ids that the edges, and any labels, name."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from pipeline.engine.budget import Budget, Memory
from pipeline.engine.builds import Build, Receipt
from pipeline.engine.phases import Phase, Phases, units
from pipeline.sources.tables.cells import are_missing, id_cells, is_integer_id, matches, may_hold
from pipeline.sources.tables.schema import Columns, Schema
from pipeline.stages.ingest.nodes import NO_IDS, IdIndex, Nodes, endpoints, index_bytes
from pipeline.stages.ingest.stored_text import IDS, StoredText
from pipeline.stages.ingest.timing import Timing


@dataclass(frozen=True)
class _IdColumns:
    columns: Columns
    indices: Sequence[int]  # One or both ends of the edges, or the ids of the labels.
    are_keys: bool = False
    timing: Timing | None = None  # If it leaves later edges out. Their ids then make no nodes.

    def read(self, start: int, stop: int) -> Iterator[tuple[pa.Array, bool]]:
        """The ids row by row, and whether the files have them as text."""
        spec, time = self.columns.spec, self.timing and self.timing.reader(self.columns)
        wanted = [*self.indices, time.index] if time else self.indices
        for rows in self.columns.table.read(start, stop, wanted):
            cells = rows.columns(wanted)
            times = time.read(rows, cells.pop(), is_needed=False) if time else None
            is_text = (
                spec.separator or spec.bipartite or not all(is_integer_id(c.type) for c in cells)
            )
            if len(cells) == 1:
                ids = id_cells(rows, cells[0])
            else:
                both = pa.concat_arrays(endpoints(self.columns, rows, cells))
                ids = both.take(np.arange(len(both)).reshape(2, -1).T.ravel())
            if self.timing and times is not None:
                ids = ids.filter(~self.timing.are_later(times).repeat(len(cells)))
            yield ids, bool(is_text)


class EdgeIds:
    """They are numbered as they first appear. So the units run in order."""

    def __init__(
        self,
        schema: Schema,
        node_type: int,
        build: Build,
        block_rows: int,
        budget: Budget,
        timing: Timing,
    ) -> None:
        self._build, self._block_rows, self._budget = build, block_rows, budget
        self._type, self._name = schema.types[node_type], f"{IDS}{node_type or ''}"
        given = [
            _IdColumns(
                edges.columns,
                [edges.columns.ends[end] for end in ends],
                edges.reads_keys,
                timing if timing.cuts(edges.columns) else None,
            )
            for edges, ends in schema.ends_at(node_type)
        ]
        # Without named types, a label for an id that no edge has is more likely a slip. But
        # where there are times, a node may have a label before it has an edge.
        if self._type.name or schema.clock:
            given += [_IdColumns(c, [c.id]) for c in self._type.tables if c.id is not None]
        self._as_whole = all(each.columns.has_whole_ids(each.indices) for each in given)
        self._blocks = [
            (each, start)
            for each in given
            for start in range(0, each.columns.table.rows, block_rows)
        ]
        self._ids = StoredText.new(build, self._name, len(self._blocks), 2 * block_rows)
        self._growing, self._next_block = IdIndex(0, self._as_whole), 0

    def phases(self, first: int, work_bytes: int) -> Phases[Nodes]:
        """`first` is the number of the type's first node."""
        work = units(self._name, self._ids.blocks, partial(self._collect, work_bytes))
        work = [replace(each, stream=self._name) for each in work]
        yield Phase("finding the nodes", work, Memory(0, work_bytes), writes=self._ids.arrays)
        found = [self._build.found(each.units[0]) for each in work]
        count, with_point = (
            sum(each[key] for each in found) for key in ("new_nodes", "with_point")
        )
        return Nodes(
            count, self._ids, None, self._type.name, first, self._as_whole, bool(with_point)
        )

    def _collect(self, work_bytes: int, block: int) -> Receipt:
        add = partial(self._add, work_bytes)
        if block < self._next_block:  # A unit may be run again.
            self._growing, self._next_block = IdIndex(0, self._as_whole), 0
        for earlier in range(self._next_block, block):  # Those that were finished elsewhere.
            add(self._ids.read(earlier))
        (given, start), found, with_point, text_ids = self._blocks[block], [], 0, False
        for ids, is_text in given.read(start, start + self._block_rows):
            text_ids |= is_text and self._name == IDS
            # What is left out here is no node, and so an unknown endpoint or an empty key.
            present = ids.filter(pc.invert(pc.is_in(ids, pa.array(NO_IDS))))
            # Among numbers or keys, NULL is no id.
            if (self._as_whole or given.are_keys) and may_hold(present, b"NnA?"):
                present = present.filter(~are_missing(present))
            found.append(present.filter(add(present)))
            if self._as_whole and may_hold(present, b"."):
                with_point += int(matches(present, r"-?\d+\.0+$").sum())
        self._next_block, new = block + 1, pa.concat_arrays(found)
        chunks = self._ids.write(block, new, given.columns.show(given.indices))
        counts = {"new_nodes": len(new), "with_point": with_point, "text_ids": text_ids}
        return Receipt(chunks=chunks, found=counts)

    def _add(self, work_bytes: int, ids: pa.Array) -> NDArray[np.bool_]:
        index = self._growing
        if (needed := index.count + len(ids)) > index.capacity:
            both_bytes = index_bytes(index.capacity) + index_bytes(capacity := 3 * needed // 2)
            self._budget.workers_for(Memory(both_bytes, work_bytes))  # Raises if too large.
            index.enlarge(capacity)
        return index.add(ids)
