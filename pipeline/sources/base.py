"""What ingest asks of a source. A source parses; ingest checks what the numbers mean."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType
from typing import Any, ClassVar

from numpy.typing import NDArray

from hopmill.bundle import Split
from hopmill.errors import InputError

# Local files to hash, and text that stands for itself.
Content = Sequence[Path | str]
Classes = list[int] | list[str]
ARROW_BYTES = 55_000_000  # What the library that reads tables adds to the process.


class RowError(InputError):
    def __init__(self, problem: str, advice: str) -> None:
        super().__init__(f"{problem}. {advice}".strip())
        self.problem = problem


class Table(ABC):
    """A matrix of numbers, read a block of rows at a time."""

    name: str  # Its file, for messages.
    columns: int

    @abstractmethod
    def read(self, start: int, stop: int) -> NDArray[Any]:
        """Rows start to stop, (rows, columns), in any numeric type. Fewer if the table ends."""

    @abstractmethod
    def read_bytes(self, rows: int) -> int:
        """The peak memory of reading so many rows."""

    def stream(self, row: int) -> str | None:
        """Blocks that start in the same stream are best read in order, by one thread at a time."""
        return None

    def place(self, row: int) -> str:
        """The file and the line or index of a row, for messages."""
        return f"{self.name}, row {row}"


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
    features: Sequence[Table]  # Side by side. With none, ingest makes random ones.
    labels: Table | None
    # Each split's node numbers, or each node's split. With neither, ingest makes one.
    split: Mapping[Split, Table] | Table | None
    counts_from: str  # Where the numbers of nodes and edges are stated, for messages.
    # Checks of whole files that reading in blocks does not make. Each raises if it fails.
    checks: Mapping[str, Callable[[], None]] = field(default_factory=dict)
    feature_names: Sequence[str] | None = None  # Default: x0, x1 and so on.
    classes: Classes | None = None  # When labels are places in this list, and not names.
    held_bytes: int = 0  # Memory that all the tables' readers share.


class Source(ABC):
    name: str  # Where it is, for messages.
    contents: Mapping[str, Content]  # All that decides the graph, by name.
    missing: str | None = None  # What keeps it from being read, when only some files are there.
    has_description: bool | None = None  # A dataset.yaml. None for a layout that takes none.
    is_slow_to_open = False  # Reading its headers takes a pass over a large archive.
    is_own: ClassVar[bool] = False  # A user's own graph, and never a published dataset.
    library_bytes = 0  # What reading it adds to the process for good.
    known_features: Collection[str] = ()  # Those of the run that it is to be prepared like.
    settings: Mapping[str, Any] = MappingProxyType({})  # The pipeline's, that come with the data.

    @property
    @abstractmethod
    def shape(self) -> GraphShape:
        """From headers alone, and so for some sources an estimate."""

    @property
    def unused(self) -> Sequence[str]:
        """Files or arrays beside its own, which the user may have meant it to read."""
        return ()

    @property
    def files(self) -> Mapping[str, Mapping[str, Path | str]]:
        """By the names of `contents`, each file's origin by its path in the dataset.

        Only a source that can be read with fewer files than it once had needs to list them.
        """
        return {}

    def would_read(self, name: str, path: str | None) -> bool:
        """Whether that file would be part of `name` if it were there. None stands for any."""
        return False

    def way_to_leave_out(self, name: str) -> str | None:
        """What a user does to say that files of `name` are gone on purpose."""
        return None


class ArraySource(Source):
    """A source whose nodes are numbered from 0, and whose counts are stated."""

    @property
    @abstractmethod
    def graph(self) -> RawGraph:
        """Opened on first use."""

    @property
    def shape(self) -> GraphShape:
        return self.graph.shape
