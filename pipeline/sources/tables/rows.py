"""What every format's reader gives: a file, as pieces of consecutive rows."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

# Arrow's own pool keeps what it frees, which the memory budget could not account for.
pa.set_memory_pool(pa.system_memory_pool())


@dataclass(frozen=True)
class Rows(ABC):
    """A few megabytes of one file. Columns are numbered as in the table, and not as in the file."""

    file: str
    places: NDArray[np.int64]  # Each row's line in a text file, or number from 1 in another.
    # Each of the table's columns: its position in the file, or the value it has in all the file.
    layout: Sequence[int | str | None] = field(default=(), kw_only=True)

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, rows: slice) -> Self:
        return replace(self, places=self.places[rows], **self._sliced(rows))

    def column(self, index: int) -> pa.Array:
        if isinstance(where := self.layout[index], int):
            return self._column(where)
        return pa.repeat(pa.scalar(where, pa.string()), len(self))

    def block(self, columns: Sequence[int]) -> "pa.Array | NDArray[Any] | None":
        """Many columns' cells, row after row, if that is quicker than a column at a time."""
        stored = [where for index in columns if isinstance(where := self.layout[index], int)]
        return self._block(np.array(stored)) if len(stored) == len(columns) else None

    def place(self, row: int) -> str:
        return f"{self.file}, row {self.places[row]}"

    @abstractmethod
    def _sliced(self, rows: slice) -> dict[str, Any]: ...

    @abstractmethod
    def _column(self, position: int) -> pa.Array: ...

    def _block(self, positions: NDArray[np.int64]) -> "pa.Array | NDArray[Any] | None":
        return None


class Run(NamedTuple):
    """Rows that can be read without those before them."""

    position: int  # A byte of text, a row group of Parquet, or a row of an array.
    first_place: int
    rows: int


@dataclass
class Scan:
    runs: list[Run] = field(default_factory=list)
    skipped: Counter[str] = field(default_factory=Counter)  # The lines that are not rows, by kind.


class TableFile(ABC):
    name: str
    names: list[str] | None  # None without a header.
    width: int  # 0 if the file has nothing in it.
    reader_bytes: int  # The most that reading a piece holds.
    # Where row i is node i, a row of empty cells is a node too.
    keeps_empty_rows = False

    @abstractmethod
    def pieces(self, run: Run | None, positions: Sequence[int]) -> Iterator[Rows]:
        """From the run, or else the start, to the end of the file. Other columns may be absent."""

    @abstractmethod
    def scan(self) -> Scan: ...

    @abstractmethod
    def estimate_rows(self) -> float: ...

    @property
    def details(self) -> Mapping[str, str]:
        """What was decided about it that the user should see."""
        return {}
