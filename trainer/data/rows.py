"""Sets of a bundle's rows: choosing them, and reading their ids and values."""

import tempfile
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet
from numpy.typing import NDArray

from hopmill.arrow import start_without_pandas
from hopmill.bundle import IDS_NAME, Bundle
from hopmill.half import FLOAT32_MAX
from hopmill.wording import show
from trainer.data.matching import places_of

Rows = NDArray[np.int64]  # Row numbers in a bundle. They are not the numbers of the rows' nodes.
EXTREME_SIZE = FLOAT32_MAX**0.5 / 1000  # A sum of such values' squares can overflow.

start_without_pandas()


def even_batches(rows: Rows, most: int, rng: np.random.Generator | None = None) -> Iterator[Rows]:
    """Batches of equal size, since a last one of a few rows would step on a noisy gradient."""
    order = rows if rng is None else rng.permutation(rows)
    # Ascending rows read each file forwards.
    return map(np.sort, np.array_split(order, max(-(-len(rows) // most), 1)))


def fixed_sample(rows: Rows, most: int | None) -> Rows:
    """At most so many of these ascending rows: the same ones in every run, whatever its seed."""
    return rows if most is None or len(rows) <= most else rows[fixed_places(len(rows), most)]


def fixed_places(count: int, most: int) -> Rows:
    """The same, of the numbers below `count`."""
    return np.sort(np.random.default_rng(0).choice(count, min(count, most), replace=False))


def read_ids(bundle: Bundle) -> pa.Array:
    """The user's own ids, or else the nodes' numbers.

    They are unpacked to a mapped file, to be read in any order without all being in memory.
    """
    if IDS_NAME not in bundle.manifest.files:
        return pa.array(bundle.array("node_index"))
    with (
        pyarrow.parquet.ParquetFile(bundle.file(IDS_NAME), pre_buffer=False) as table,
        tempfile.TemporaryFile() as numbers,
        tempfile.TemporaryFile() as text,
    ):
        pieces = (
            batch.column(0) for batch in table.iter_batches(columns=["id"], use_threads=False)
        )
        if table.schema_arrow.types[0] == pa.int64():
            for ids in pieces:
                numbers.write(ids.to_numpy().data)
            return pa.array(_mapped(numbers).view(np.int64))
        numbers.write(bytes(8))
        for ids in pieces:
            _, offsets, characters = ids.buffers()
            ends = np.frombuffer(offsets, np.int32)[ids.offset :][: len(ids) + 1].astype(np.int64)
            numbers.write((ends[1:] - ends[0] + text.tell()).data)
            text.write(characters[ends[0] : ends[-1]])
        buffers = (pa.py_buffer(_mapped(file)) for file in (numbers, text))
        return pa.LargeStringArray.from_buffers(table.metadata.num_rows, *buffers)


def read_times(bundle: Bundle) -> pa.Array:
    """Of a bundle whose rows are timed: timestamps, or numbers."""
    with pyarrow.parquet.ParquetFile(bundle.file(IDS_NAME), pre_buffer=False) as table:
        return table.read(["time"], use_threads=False).column(0).combine_chunks()


def _mapped(file: IO[bytes]) -> NDArray[Any]:
    file.flush()
    return np.asarray(np.memmap(file, mode="r"))


def extreme_value_advice(bundle: Bundle) -> str | None:
    """Names the bundle's largest feature value, if it is large enough to explain an overflow.

    Every row is searched, as the hops carry one node's value into its neighbours' outputs.
    """
    largest, start = (0.0, 0, 0), 0
    for sizes in map(np.abs, bundle.feature_batches(np.arange(bundle.num_rows))):
        place = np.unravel_index(sizes.argmax(), sizes.shape)
        largest = max(largest, (float(sizes[place]), start + int(place[0]), int(place[1])))
        start += len(sizes)
    size, row, column = largest
    if size < EXTREME_SIZE:
        return None
    return (
        f"The column {show(bundle.manifest.feature_names[column])} has a value of size "
        f"{size:.3g} at {describe_row(bundle, row)}. Correct it, and repeat `pipeline run`."
    )


def describe_row(bundle: Bundle, row: int) -> str:
    return f"node {show(str(read_ids(bundle)[row].as_py()))} (row {row:,})"


def read_columns(bundle: Bundle, rows: Rows, names: list[str]) -> NDArray[np.float32]:
    """These features of these rows, before any hop, as (rows, features)."""
    every = bundle.manifest.feature_names
    columns = slice(None) if names == every else places_of(names, every)
    values, start = np.empty((len(rows), len(names)), np.float32), 0
    for batch in bundle.feature_batches(rows):
        values[start : start + len(batch)] = batch[:, columns]
        start += len(batch)
    return values
