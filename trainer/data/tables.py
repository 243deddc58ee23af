"""Arrow tables: as Parquet files with checksums, and to and from a bundle's matrices."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet
from numpy.typing import NDArray

from hopmill.bundle import Bundle
from hopmill.errors import InputError
from hopmill.files import replacing
from trainer.data.matching import places_of
from trainer.data.rows import Rows


def write_table(path: Path, table: pa.Table) -> None:
    with replacing(path) as file:
        pyarrow.parquet.write_table(table, file, compression="zstd", write_page_checksum=True)


def read_table(path: Path) -> pa.Table:
    try:
        with pyarrow.parquet.ParquetFile(path, page_checksum_verification=True) as file:
            return file.read()
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"{path} is missing or damaged.") from error


def read_columns(bundle: Bundle, rows: Rows, names: list[str]) -> NDArray[np.float32]:
    """These features of these rows, before any hop, as (rows, features)."""
    every = bundle.manifest.feature_names
    columns = slice(None) if names == every else places_of(names, every)
    values, start = np.empty((len(rows), len(names)), np.float32), 0
    for batch in bundle.feature_batches(rows):
        values[start : start + len(batch)] = batch[:, columns]
        start += len(batch)
    return values


def as_lists(matrix: NDArray[Any]) -> pa.Array:
    """A list for each row."""
    return pa.FixedSizeListArray.from_arrays(matrix.ravel(), matrix.shape[1])


def as_matrix(lists: pa.ChunkedArray) -> NDArray[Any]:
    values = lists.combine_chunks().flatten().to_numpy()
    return np.asarray(values).reshape(len(lists), lists.type.list_size)


def class_lists(
    names: pa.Array, has_class: NDArray[np.bool_], is_null: NDArray[np.bool_] | None = None
) -> pa.Array:
    """A list of class names for each row of (rows, classes)."""
    offsets = np.concatenate([[0], has_class.sum(axis=1).cumsum()])
    mask = None if is_null is None else pa.array(is_null)
    return pa.ListArray.from_arrays(offsets, names.take(has_class.nonzero()[1]), mask=mask)
