"""What ingest asks of a source. A source parses; ingest checks what the numbers mean."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property, partial
from itertools import accumulate, pairwise
from pathlib import Path
from types import MappingProxyType
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from hopmill.bundle import Split
from hopmill.columns import DIRECTIONS, Preparation, Vocabulary, count_name, statistic_names
from hopmill.errors import InputError
from pipeline.engine.shared import Shared, Workspace
from pipeline.sources.archives import Bytes
from pipeline.sources.folders import Folder

# What a fingerprint is made from: a Path is a local file to hash, and text is hashed as it is.
Content = Sequence[Path | str]
Classes = list[int] | list[str]
NO_EDGE, LATER_EDGE = -2, -3  # In place of the source of a row that gives no edge.
ARROW_BYTES = 55_000_000  # The memory that importing Arrow takes.

PIECE_VALUES = 1 << 18  # Of a read in place: few enough to stay in cache.
PIECE_BYTES_PER_VALUE = 16  # As it is stored, converted, and cut into lanes.
READ_SECONDS_PER_BYTE, INFLATE_SECONDS_PER_BYTE = 0.5e-9, 1 / 380e6
SLOW_BYTES = 10**9  # A larger .npz that is compressed again is slow to list.

Opener = Callable[[Mapping[str, Bytes]], "RawGraph"]


class RowError(InputError):
    """Keeps the problem apart from the advice, so that a caller can give other advice."""

    def __init__(self, problem: str, advice: str) -> None:
        super().__init__(f"{problem}. {advice}".strip())
        self.problem = problem


@dataclass(frozen=True)
class Access:
    """How a table is read in place, a few columns at a time."""

    memory_bytes: int  # Of one read, with its copies.
    value_seconds: float  # On one core, for each value that is read.
    piece_rows: int = 0  # It is read so many rows at a time, or with 0 a lane of a block.
    reads_whole_rows: bool = False  # Whichever columns are wanted.
    is_compressed: bool = False  # As one stream.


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

    def access(self, block_rows: int, lane_columns: int) -> Access | None:
        """None if it cannot be read in place."""
        return None

    def read_columns(self, start: int, stop: int, columns: slice, space: Workspace) -> NDArray[Any]:
        """As `read`, for a table that is read in place. Good until the next read with `space`."""
        return self.read(start, stop)[:, columns]

    def stream(self, row: int) -> str | None:
        """Names the stream that this row is in, or None if any block is as cheap as any other.

        Blocks that start in the same stream are best read in order, by one thread at a time.
        """
        return None

    def place(self, row: int) -> str:
        """The file and the line or index of a row, for messages."""
        return f"{self.name}, row {row}"


class ArrayFile(Table):
    """A stored vector or matrix. If `transposed`, as `edge_index` is, its columns are the rows."""

    def __init__(
        self, name: str, shape: tuple[int, ...], dtype: np.dtype[Any], transposed: bool
    ) -> None:
        if dtype.kind not in "biuf" or len(shape) not in (1, 2):
            raise InputError(
                f"{name} must be a vector or a matrix of numbers, and is an array of {dtype} with "
                f"shape {shape}."
            )
        self.name, self.shape, self._dtype, self._transposed = name, shape, dtype, transposed
        self.rows, self.columns = self._rows_and_columns(shape)

    def check_rows(self, rows: int, stated_in: str) -> None:
        if self.rows != rows:
            raise InputError(f"{self.name} has {self.rows:,} rows, and {stated_in} has {rows:,}.")

    def place(self, row: int) -> str:
        return f"{self.name}, {'column' if self._transposed else 'row'} {row}"

    def _rows_and_columns(self, shape: tuple[int, ...]) -> tuple[int, int]:
        height, width = (*shape, 1)[:2]
        return (width, height) if self._transposed else (height, width)


class ArrayTable(Table):
    """An array that is loaded when it is first read, and then kept."""

    def __init__(self, name: str, columns: int, load: Callable[[], NDArray[Any]]) -> None:
        self.name, self.columns, self.values = name, columns, Shared(load)

    @classmethod
    def of(cls, name: str, values: NDArray[Any]) -> "ArrayTable":
        """For a small array, as it is pickled with the table."""
        return cls(name, (*values.shape, 1)[1], lambda: values)

    def read_bytes(self, rows: int) -> int:
        return 0

    def read(self, start: int, stop: int) -> NDArray[Any]:
        return self.values.get()[start:stop].reshape(-1, self.columns)

    def stream(self, row: int) -> str:
        return self.name  # So that only one worker loads it.


@dataclass(frozen=True)
class GraphShape:
    nodes: int
    edges: int
    features: int
    targets: int  # Nodes in any split.
    label_columns: int = 1
    other_nodes: int = 0  # Of the types that are not predicted. They are numbered last.

    @property
    def predicted_nodes(self) -> int:
        return self.nodes - self.other_nodes


@dataclass(frozen=True)
class Relation:
    name: str
    rows: int
    between: tuple[int, int] = (0, 0)  # The places of its ends' node types.
    has_statistics: bool = False
    values: tuple[str, ...] = ()  # The columns of numbers that those are taken of.
    weighted_by: str | None = None  # The name of that column.
    # Its times are stored, for timed rows. Its statistics are then the sweep's, and not ingest's.
    is_timed: bool = False
    has_direction: bool | None = None  # For its statistics. None if only its edges can tell.

    @property
    def statistic_names(self) -> list[str]:
        names = []
        for direction in DIRECTIONS if self.has_statistics else ():
            names.append(count_name(self.name, direction))
            names += [
                n for each in self.values for n in statistic_names(self.name, direction, each)
            ]
        return names


@dataclass(frozen=True, kw_only=True)
class RawRelation(Relation):
    table: Table  # Source, target, the values, any weight that is not one of those, and any time.
    weight: int | None = None  # Its column in the table.
    has_empty_keys: bool = False  # A row whose source is NO_EDGE is then passed over.
    has_later_rows: bool = False  # So is one whose source is LATER_EDGE.

    def stored(self) -> Relation:
        return Relation(**{each.name: getattr(self, each.name) for each in fields(Relation)})


@dataclass(frozen=True)
class WordTable:
    """The features of some columns of categories and text, as the bits of 32-bit numbers."""

    table: Table
    vocabularies: Sequence[Vocabulary]
    node_type: int

    @property
    def names(self) -> list[str]:
        return [name for vocabulary in self.vocabularies for name in vocabulary.names]


@dataclass(frozen=True)
class CarriedFolds:
    count: int  # With 0, the run had none.
    table: Table  # Each training node's.


@dataclass(frozen=True)
class RawGraph:
    """A table of labels or features has a row for each node of its type."""

    shape: GraphShape  # Its features are the columns of numbers.
    edges: Table | Sequence[RawRelation]  # A table has only source and target.
    features: Sequence[Table]  # Side by side. With none, ingest makes random ones.
    labels: Table | None
    # Each split's node numbers, or each node's split. With None, ingest makes a split.
    split: Mapping[Split, Table] | Table | None
    counts_from: str  # Where the numbers of nodes and edges are stated, for messages.
    # Checks of whole files that reading in blocks does not make. Each raises if it fails.
    checks: Mapping[str, Callable[[], None]] = field(default_factory=dict)
    feature_names: Sequence[str] | None = None  # Default: x0, x1 and so on.
    classes: Classes | None = None  # If given, a label is an index into this list.
    held_bytes: int = 0  # Memory that all the tables' readers share.
    # Gives the hashes of the ids of nodes start to stop, in pieces. Default: their numbers'.
    id_hashes: Callable[[int, int], Iterable[NDArray[np.uint64]]] | None = None
    is_regression: bool = False
    node_types: Mapping[str, int] = field(default_factory=dict)  # Their counts, if they have names.
    feature_types: Sequence[int] = ()  # Of each table of features. Default: it has every node.
    words: Sequence[WordTable] = ()
    # If the labels, their classes and the split are a run's, and so are to be taken as they are.
    carried: CarriedFolds | None = None

    @property
    def type_ranges(self) -> list[range]:
        starts = accumulate(self.node_types.values() or [self.shape.nodes], initial=0)
        return [range(*bounds) for bounds in pairwise(starts)]

    @property
    def relations(self) -> Sequence[RawRelation]:
        if isinstance(self.edges, Table):
            return [RawRelation("edges", self.shape.edges, table=self.edges)]
        return self.edges

    @property
    def pairs(self) -> Table:
        """The edges of a graph that has no relations."""
        assert isinstance(self.edges, Table)
        return self.edges

    @property
    def is_weighted(self) -> bool:
        return any(each.weight is not None for each in self.relations)


class Source(ABC):
    """A dataset's raw files. Making one only finds them: they are opened on first use.

    A source and its tables are pickled for a cluster's workers, so whatever is open or large is
    held in a `Shared`, which each process fills for itself.
    """

    name: str  # Where it is, for messages.
    contents: Mapping[str, Content]  # All that decides the graph. Stores keep its fingerprints.
    missing: str | None = None  # Says which file is absent, if it cannot be read without it.
    has_description: bool | None = None  # Has it a dataset.yaml? None if the layout needs none.
    is_slow_to_open = False  # Reading its headers takes a pass over a large archive.
    is_own: ClassVar[bool] = False  # A user's own graph, and never a published dataset.
    library_bytes = 0  # The memory of the libraries that read it, which is never given back.
    like: Preparation | None = None  # That of the run which --like names.
    settings: Mapping[str, Any] = MappingProxyType({})  # Pipeline settings that it comes with.
    unused: Sequence[str] = ()  # Files or arrays beside its own, which may be meant to be read.
    # For each key of `contents`, its files: each one's path in the dataset, and its origin. This
    # shows that a file has vanished, so a source that needs all its files need not list them.
    files: Mapping[str, Mapping[str, Path | str]] = MappingProxyType({})

    @property
    @abstractmethod
    def shape(self) -> GraphShape:
        """From headers alone, and so for some sources an estimate."""

    @property
    def feature_array(self) -> Table | None:
        """The one array that may be all the features, with a row for each node in turn."""
        return None

    def would_read(self, name: str, path: str | None) -> bool:
        """Whether `contents[name]` would include this file if it existed. None means any file."""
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

    @property
    def feature_array(self) -> Table | None:
        return self.graph.features[0] if self.graph.features else None


class NamedFiles(ArraySource):
    """A source that is a few files with fixed names, as the published datasets are."""

    def __init__(self, name: str, found: Mapping[str, Bytes | str], open_graph: Opener) -> None:
        """In place of a file that is absent, `found` has the path where it should be."""
        files = {key: file for key, file in found.items() if isinstance(file, Bytes)}
        self.name, self._open = name, partial(open_graph, files)
        self.missing = next((f"{found[key]} is missing" for key in found if key not in files), None)
        self.contents = {name: [file.origin] for name, file in files.items()}
        self.library_bytes = ARROW_BYTES * any(name.endswith((".csv", ".index")) for name in files)
        self.is_slow_to_open = any(
            name.endswith(".npz") and file.sequential and file.size > SLOW_BYTES
            for name, file in files.items()
        )

    @classmethod
    def find(cls, folder: Folder, names: Iterable[str], open_graph: Opener) -> "NamedFiles":
        found = {name: folder.file(name) or f"{folder.name}/{name}" for name in names}
        return cls(folder.name, found, open_graph)

    @cached_property
    def graph(self) -> RawGraph:
        return self._open()
