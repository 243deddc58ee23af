"""What ingest asks of a source. A source parses; ingest checks what the numbers mean."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from numpy.typing import NDArray

from trainer.bundle import Split


class Table(Protocol):
    """A matrix of numbers, read a block of rows at a time."""

    @property
    def name(self) -> str:
        """Its file, for messages."""

    @property
    def columns(self) -> int: ...

    @property
    def sequential(self) -> bool:
        """Whether blocks are best read in order, by one thread at a time."""

    def read_bytes(self, rows: int) -> int:
        """The peak memory of reading so many rows."""

    def read(self, start: int, stop: int) -> NDArray[Any]:
        """Rows start to stop, (rows, columns), in any numeric type. Fewer if the table ends."""

    def place(self, row: int) -> str:
        """The file and the line or index of a row, for messages."""


@dataclass(frozen=True)
class GraphShape:
    nodes: int
    edges: int
    features: int
    targets: int  # Nodes in any split.
    label_columns: int = 1


@dataclass(frozen=True)
class RawGraph:
    shape: GraphShape
    edges: Table  # Source and target.
    features: Table
    labels: Table
    splits: Mapping[Split, Table]  # Node numbers.
    counts_from: str  # Where the numbers of nodes and edges are stated, for messages.
    # Checks of whole files that reading in blocks does not make. Each raises if it fails.
    checks: Mapping[str, Callable[[], None]] = field(default_factory=dict)


class Source(Protocol):
    @property
    def name(self) -> str:
        """Where it is, for messages."""

    @property
    def missing(self) -> str | None:
        """What keeps it from being read, when only some of its files are there."""

    @property
    def contents(self) -> Mapping[str, Path | str]:
        """What decides the graph, by name: files to hash, or text that stands for itself."""

    @property
    def graph(self) -> RawGraph:
        """Opened on first use, from headers and counts alone."""


def raw_files(source: Source) -> Sequence[Path]:
    return [path for path in source.contents.values() if isinstance(path, Path)]
