"""The record's files: Parquet tables, with checksums."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet
from numpy.typing import NDArray

from hopmill.errors import InputError
from hopmill.files import replacing


def write_table(path: Path, table: pa.Table) -> None:
    with replacing(path) as file:
        pyarrow.parquet.write_table(table, file, compression="zstd", write_page_checksum=True)


def read_table(path: Path) -> pa.Table:
    try:
        with pyarrow.parquet.ParquetFile(path, page_checksum_verification=True) as file:
            return file.read()
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"{path} is missing or damaged.") from error


def as_lists(matrix: NDArray[Any]) -> pa.Array:
    """A list for each row."""
    return pa.FixedSizeListArray.from_arrays(matrix.ravel(), matrix.shape[1])


def as_matrix(lists: pa.ChunkedArray) -> NDArray[Any]:
    values = lists.combine_chunks().flatten().to_numpy()
    return np.asarray(values).reshape(len(lists), lists.type.list_size)
