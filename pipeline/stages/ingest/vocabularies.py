"""Fits a vocabulary to each column of categories or text, or takes it from --like.

Only a sample of the training graph's nodes is looked at, which a hash of their ids chooses. So a
column with millions of different values takes no more memory than any other.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from hopmill.bundle import Split
from hopmill.columns import Preparation, Vocabulary
from pipeline.engine.arrays import ArrayLayout, StoredArray
from pipeline.engine.budget import Memory
from pipeline.engine.builds import Build, Receipt
from pipeline.engine.phases import Phase, Phases, unit
from pipeline.engine.shared import Shared
from pipeline.kernels.ids import ABSENT
from pipeline.sources.base import RawGraph
from pipeline.sources.tables.pieces import Piece
from pipeline.sources.tables.schema import Columns
from pipeline.sources.tables.words import (
    KINDS,
    WORKING_BYTES,
    Kind,
    WordReader,
    fit_vocabulary,
    word_cells,
)
from pipeline.stages.ingest.blocks import block_units
from pipeline.stages.ingest.columns import ColumnTable, by_pieces
from pipeline.stages.ingest.hashed import in_sample
from pipeline.stages.ingest.nodes import Nodes
from pipeline.stages.ingest.settings import IngestSettings
from pipeline.stages.ingest.split import BLOCK_ROWS, read_split, split_bytes
from pipeline.stages.ingest.stored_text import StoredText

SAMPLE_ROWS = 1 << 14
SAMPLED_CHARACTERS = 1000  # Of a cell.
FIRST_PIECES = 4
BYTES_PER_SAMPLED_BYTE = 8  # As cells, as words, and in the table that counts those.


@dataclass(frozen=True)
class WordColumns:
    """One table's columns of categories and text."""

    columns: Columns
    node_type: int
    kinds: dict[int, Kind]  # By index.

    @classmethod
    def of(cls, columns: Columns, node_type: int, like: Preparation | None) -> "WordColumns":
        kinds = {index: kind for kind in KINDS for index in columns.find(kind)}
        if like is not None:
            known = like.vocabularies
            kinds = {at: kind for at, kind in kinds.items() if columns.feature_name(at) in known}
        return cls(columns, node_type, kinds)

    def fit(self, cells: Sequence[pa.Array], settings: IngestSettings) -> list[Vocabulary]:
        most = {"categorical": settings.category_features, "text": settings.text_features}
        return [
            fit_vocabulary(self.columns.feature_name(index), kind, its_cells, most[kind])
            for (index, kind), its_cells in zip(self.kinds.items(), cells, strict=True)
        ]

    def of_run(self, like: Preparation) -> list[Vocabulary]:
        known = like.vocabularies
        return [known[self.columns.feature_name(index)] for index in self.kinds]

    @cached_property
    def first_cells(self) -> list[pa.Array]:
        """Of each column, to estimate from."""
        indices = list(self.kinds)
        pieces = islice(self.columns.table.pieces(indices, is_sample=True), FIRST_PIECES)
        return _joined(
            [_sampled(rows, indices, np.ones(len(rows), bool)) for rows in pieces], indices
        )

    @property
    def row_bytes(self) -> float:
        return float(sum(16 + cells.nbytes / max(len(cells), 1) for cells in self.first_cells))

    def table(self, vocabularies: Sequence[Vocabulary]) -> ColumnTable:
        files, reader = self.columns.table, WordReader(list(self.kinds), vocabularies)
        fill = by_pieces(files, reader.indices, reader.read_piece)
        return ColumnTable(
            files, reader.indices, reader.packed_columns, fill, "uint32", extra_bytes=WORKING_BYTES
        )

    @property
    def reader_bytes(self) -> int:
        return self.columns.table.reader_bytes(list(self.kinds)) + WORKING_BYTES

    def fitting_bytes(self, rows: int) -> int:
        sample_bytes = int(BYTES_PER_SAMPLED_BYTE * self.row_bytes * min(rows, SAMPLE_ROWS))
        return sample_bytes + self.reader_bytes


def _sampled(rows: Piece, indices: list[int], wanted: NDArray[np.bool_]) -> list[pa.Array]:
    arrays = (cells.filter(wanted) for cells in rows.columns(indices))
    return [pc.utf8_slice_codeunits(word_cells(rows, c), 0, SAMPLED_CHARACTERS) for c in arrays]


def _joined(pieces: list[list[pa.Array]], indices: list[int]) -> list[pa.Array]:
    nothing = [pa.array([], pa.string()) for _ in indices]
    return [pa.concat_arrays(column) for column in zip(nothing, *pieces, strict=True)]


class VocabularyFitter:
    def __init__(
        self, graph: RawGraph, build: Build, settings: IngestSettings, block_rows: int
    ) -> None:
        self._graph, self._build, self._settings = graph, build, settings
        self._block_rows, self._is_sampled = block_rows, Shared(_sample, graph, settings)
        self.scratch: list[StoredArray] = []

    def phases(
        self, tables: Sequence[tuple[WordColumns, Nodes, StoredText | None]]
    ) -> Phases[list[list[Vocabulary]]]:
        """Each table comes with its type's nodes, and with its ids unless it is in their order."""
        sampling, fitting, graph = [], [], self._graph
        for words, nodes, ids in tables:
            files, name = words.columns.table, f"sample-{words.columns.key}"
            layout = ArrayLayout(dtype="uint8", rows=files.rows, block_rows=self._block_rows)
            # Room for every cell at four bytes a character.
            most_cells = 4 * len(words.kinds) * self._block_rows
            text = StoredText.new(self._build, name, max(layout.blocks, 1), most_cells)
            self.scratch += text.arrays
            store = partial(self._store, words, nodes, ids, text, layout)
            sampling += block_units(name, files.stream, layout, store)
            fitting.append(unit(f"words-{words.columns.key}", partial(self._fit, words, text)))

        work_bytes = max(words.fitting_bytes(nodes.count) for words, nodes, _ in tables)
        # One thread reads the split, while the others wait for it.
        work_bytes = max(work_bytes, split_bytes(graph, graph.shape.nodes))
        memory = Memory(graph.held_bytes + graph.shape.nodes, work_bytes)
        yield Phase("sampling the words", sampling, memory, writes=self.scratch)
        yield Phase("counting the words", fitting, memory, reads=self.scratch)
        found = (self._build.found(each.units[0])["vocabularies"] for each in fitting)
        return [[Vocabulary(**fields) for fields in each] for each in found]

    def _store(
        self,
        words: WordColumns,
        nodes: Nodes,
        ids: StoredText | None,
        text: StoredText,
        layout: ArrayLayout,
        block: int,
    ) -> Receipt:
        """The sampled rows' cells, one column after another."""
        (start, stop), indices = layout.bounds(block), list(words.kinds)
        is_sampled = self._is_sampled.get()[nodes.first :][: nodes.count]
        if ids is None:
            wanted = is_sampled[start:stop]
        else:
            found = [nodes.find(cells) for _, cells in ids.read_rows(start, stop)]
            its_nodes = np.concatenate([np.empty(0, np.int64), *found])
            wanted = is_sampled[its_nodes] & (its_nodes != ABSENT)
        pieces = []
        for rows in words.columns.table.read(start, stop, indices):
            pieces.append(_sampled(rows, indices, wanted[: len(rows)]))
            wanted = wanted[len(rows) :]
        cells = pa.concat_arrays(_joined(pieces, indices))
        return Receipt(chunks=text.write(block, cells, words.columns.show(indices)))

    def _fit(self, words: WordColumns, text: StoredText) -> Receipt:
        blocks, count = [text.read(block) for block in text.blocks], len(words.kinds)
        cells = [
            pa.concat_arrays([b[at * len(b) // count :][: len(b) // count] for b in blocks])
            for at in range(count)
        ]
        fitted = words.fit(cells, self._settings)
        return Receipt(found={"vocabularies": [each.model_dump() for each in fitted]})


def _sample(graph: RawGraph, settings: IngestSettings) -> NDArray[np.bool_]:
    """Of each type, about SAMPLE_ROWS of the nodes that are in the training graph."""
    is_sampled = read_split(graph, settings)[0] == Split.TRAIN
    # A graph that is only to be predicted may have no training node.
    is_sampled[graph.shape.predicted_nodes if is_sampled.any() else 0 :] = True
    for nodes in graph.type_ranges:
        share = SAMPLE_ROWS / max(int(is_sampled[nodes.start : nodes.stop].sum()), 1)
        for start in nodes[::BLOCK_ROWS]:
            stop = min(start + BLOCK_ROWS, nodes.stop)
            is_sampled[start:stop] &= in_sample(graph, start, stop, share)
    return np.asarray(is_sampled)
