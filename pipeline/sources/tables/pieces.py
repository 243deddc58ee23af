"""What the reader of each format provides: a file, as pieces of consecutive rows.

An index numbers a column of the table, and a position numbers a column of one of its files.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from hopmill.arrow import start_without_pandas

# Arrow's own pool keeps what it frees, which the memory budget could not account for.
pa.set_memory_pool(pa.system_memory_pool())
start_without_pandas()


@dataclass(frozen=True)
class Piece(ABC):
    """Consecutive rows of one file, a few megabytes of them."""

    file: str
    places: NDArray[np.int64]  # Each row's line in a text file, or number from 1 in another.
    content: Any  # In the format's own form. Slicing it gives some of the rows.
    # For each of the table's columns: its position in the file or, if a folder's name gives the
    # column, its value.
    layout: Sequence[int | str | None] = field(default=(), kw_only=True)
    is_utf8 = False  # Whether its text has been checked. Parquet's reader does not do that.

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, rows: slice) -> Self:
        if len(places := self.places[rows]) == len(self):
            return self  # Slicing costs as much as the table is wide.
        return replace(self, places=places, content=self.content[rows])

    def columns(self, indices: Sequence[int]) -> list[pa.Array]:
        """Ask for all that are needed at once: text is parsed anew for each call."""
        sources = [self.layout[index] for index in indices]
        stored = iter(self._columns([each for each in sources if isinstance(each, int)]))
        return [
            next(stored)
            if isinstance(each, int)
            else pa.repeat(pa.scalar(each, pa.string()), len(self))
            for each in sources
        ]

    def matrix(self, indices: Sequence[int]) -> NDArray[Any] | None:
        """The columns as one matrix, or None unless all their cells are plain numbers."""
        stored = [each for index in indices if isinstance(each := self.layout[index], int)]
        return self._matrix(stored) if len(stored) == len(indices) else None

    def place(self, row: int) -> str:
        return f"{self.file}, row {self.places[row]}"

    @abstractmethod
    def _columns(self, positions: list[int]) -> list[pa.Array]: ...

    def _matrix(self, positions: list[int]) -> NDArray[Any] | None:
        return None


class Segment(NamedTuple):
    """Rows of a file that can be read without reading those before them."""

    start: int  # A byte of text, a row group of Parquet, or a row of an array.
    first_place: int  # Of its first row, as in `Piece.places`.
    rows: int


FROM_THE_START = Segment(0, 1, 0)


@dataclass
class Scan:
    segments: list[Segment] = field(default_factory=list)
    skipped: Counter[str] = field(default_factory=Counter)  # The lines that are not rows, by kind.


class TableFile(ABC):
    """One open file of a table."""

    name: str
    names: list[str] | None  # None without a header.
    width: int  # 0 if the file has nothing in it.
    keeps_empty_rows = False  # Where row i is node i, a row of empty cells is a node too.

    @abstractmethod
    def pieces(
        self, segment: Segment, positions: Sequence[int], is_sample: bool = False
    ) -> Iterator[Piece]:
        """From the segment to the end of the file. Only the columns at `positions` must be read."""

    @abstractmethod
    def reader_bytes(self, positions: Sequence[int]) -> int:
        """The peak memory of reading a piece of these columns."""

    @abstractmethod
    def scan(self) -> Scan:
        """Count the rows exactly, and cut them into segments."""

    def estimate_rows(self) -> float:
        """A format whose scan reads the whole file must do better than this."""
        return sum(segment.rows for segment in self.scan().segments)
