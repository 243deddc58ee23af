"""The labels and the split of a user's own tables, as tables of numbers."""

import re
from collections import Counter
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from hopmill.errors import InputError
from hopmill.wording import show
from pipeline.engine.budget import Memory
from pipeline.engine.builds import Build, Receipt
from pipeline.engine.phases import Phase, Phases, unit
from pipeline.sources.base import Classes, RowError
from pipeline.sources.tables.description import Description
from pipeline.sources.tables.labels import REGRESSION_ADVICE, LabelScheme, find_scheme, split_codes
from pipeline.sources.tables.numbers import NUMBER, NumberReader
from pipeline.sources.tables.pieces import Piece
from pipeline.sources.tables.schema import Columns
from pipeline.stages.base import Context
from pipeline.stages.ingest.blocks import MAX_CLASSES
from pipeline.stages.ingest.columns import (
    ColumnTable,
    by_pieces,
    decoded,
    numbers,
    split_from_masks,
)
from pipeline.stages.ingest.stored_text import StoredText

MAX_DISTINCT_LABEL_CELLS = 1_000_000
LABEL_CELL_BYTES = 400  # Of each distinct one, in the dictionaries that find the classes.


def split_table(columns: Columns, text: StoredText | None) -> ColumnTable:
    if text:
        return decoded(columns.table, text, 1, split_codes)
    return numbers(columns, "split") if columns.table.is_array else split_from_masks(columns)


@dataclass
class LabelReader:
    columns: Columns
    description: Description
    build: Build
    context: Context
    memory: Memory

    def phases(self, text: StoredText | None) -> Phases[tuple[ColumnTable, Classes]]:
        """`text` is the column's, if it holds names."""
        columns = self.columns
        if self.description.task == "regression":
            return self._numbers_to_predict(), []
        if text is None:
            table = numbers(columns, "label")
            return table, list(table.names) if columns.table.has_header else [*range(table.columns)]

        listing = unit("classes", partial(self._find_classes, text))
        yield Phase("listing the classes", [listing], self.memory, text.arrays)
        scheme = LabelScheme(**self.build.found("classes")["scheme"])
        table = decoded(columns.table, text, scheme.columns, lambda cells, _: scheme.encode(cells))
        return table, scheme.classes

    def _numbers_to_predict(self) -> ColumnTable:
        columns, words = self.columns, self.description.unlabelled or []
        if len(indices := columns.find("label")) > 1:
            problem = (
                f"is regression, which predicts one number, and there are {len(indices)} labels."
            )
            raise self.description.error("task", problem)
        reader = NumberReader(columns.numbers("label"))

        def read_piece(piece: Piece, out: NDArray[Any]) -> None:
            (cells,) = piece.columns(indices)
            if words:
                text = cells.cast("string")
                cells = pc.if_else(pc.is_in(text, pc.cast(words, "string")), None, cells)
            try:
                reader.convert(piece, [cells], out)
            except RowError as error:
                advice = (
                    "With `task: regression` a label is a number, or is listed under `unlabelled`."
                )
                raise InputError(f"{error.problem}. {advice}") from error
            out[np.isin(out, [float(word) for word in words if _is_float(word)])] = np.nan

        return ColumnTable(columns.table, indices, 1, by_pieces(columns.table, indices, read_piece))

    def _find_classes(self, text: StoredText) -> Receipt:
        columns = self.columns

        def place(cell: str) -> str:
            pieces = text.read_rows(0, columns.table.rows)
            rows = ((first, pc.index(cells, cell).as_py()) for first, cells in pieces)
            return columns.table.place(next(first + row for first, row in rows if row >= 0))

        counts: Counter[str] = Counter()
        where = columns.show(columns.find("label"))
        for _, cells in text.read_rows(0, columns.table.rows):
            values, sizes = (each.to_pylist() for each in cells.value_counts().flatten())
            counts.update(dict(zip(values, sizes, strict=True)))
            if len(counts) > MAX_DISTINCT_LABEL_CELLS:
                raise InputError(
                    f"There are over a million different labels in {where}, the limit. "
                    f"{REGRESSION_ADVICE} in dataset.yaml."
                )
            held_bytes = self.memory.shared_bytes + len(counts) * LABEL_CELL_BYTES
            # Raises if there are too many.
            self.context.budget.workers_for(Memory(held_bytes, self.memory.work_bytes))
        scheme = find_scheme(counts, self.description, place)
        if len(scheme.classes) > MAX_CLASSES:
            raise InputError(
                f"There are over {MAX_CLASSES:,} classes in {where}, the limit. "
                f"{REGRESSION_ADVICE} in dataset.yaml."
            )
        # An export that is only scored needs no second class.
        if len(scheme.classes) == 1 and self.context.like is None:
            cell = next(c for c in counts if set(scheme.names_in(c)) - {*scheme.unlabelled})
            raise InputError(
                f"{place(cell)}: every label in {where} is of this one class, "
                f"{show(str(scheme.classes[0]))}. An empty label means unlabelled, so write out "
                "the other class too. An export that is only to be scored can say `label: none` "
                "in dataset.yaml."
            )
        return Receipt(found={"scheme": scheme.model_dump()})


def _is_float(word: str) -> bool:
    return re.fullmatch(NUMBER, word, re.IGNORECASE) is not None
