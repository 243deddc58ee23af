"""What every format's reader gives: a file, as pieces of consecutive rows."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from pipeline.sources import arrow

arrow.set_up()


@dataclass(frozen=True)
class Rows(ABC):
    """A few megabytes of one file. Columns are numbered as in the table, and not as in the file."""

    file: str
    places: NDArray[np.int64]  # Each row's line in a text file, or number from 1 in another.
    content: Any  # In the format's own form. Slicing it gives some of the rows.
    # Each of the table's columns: its position in the file, or the value it has in all the file.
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
        """The columns as numbers, if they are plain ones that the format can give directly."""
        stored = [each for index in indices if isinstance(each := self.layout[index], int)]
        return self._matrix(stored) if len(stored) == len(indices) else None

    def place(self, row: int) -> str:
        return f"{self.file}, row {self.places[row]}"

    @abstractmethod
    def _columns(self, positions: list[int]) -> list[pa.Array]: ...

    def _matrix(self, positions: list[int]) -> NDArray[Any] | None:
        return None


class Run(NamedTuple):
    """Rows that can be read without those before them."""

    position: int  # A byte of text, a row group of Parquet, or a row of an array.
    first_place: int
    rows: int


FROM_THE_START = Run(0, 1, 0)


@dataclass
class Scan:
    runs: list[Run] = field(default_factory=list)
    skipped: Counter[str] = field(default_factory=Counter)  # The lines that are not rows, by kind.


class TableFile(ABC):
    name: str
    names: list[str] | None  # None without a header.
    width: int  # 0 if the file has nothing in it.
    keeps_empty_rows = False  # Where row i is node i, a row of empty cells is a node too.

    @abstractmethod
    def pieces(self, run: Run, positions: Sequence[int], is_sample: bool = False) -> Iterator[Rows]:
        """From the run to the end of the file. Other columns may be absent."""

    @abstractmethod
    def reader_bytes(self, positions: Sequence[int]) -> int:
        """The most that reading a piece of these columns holds."""

    @abstractmethod
    def scan(self) -> Scan: ...

    @abstractmethod
    def estimate_rows(self) -> float: ...
