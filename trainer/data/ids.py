"""Each row's id, in any order of rows, without holding them all in memory."""

import tempfile
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet
from numpy.typing import NDArray

from hopmill.bundle import IDS_NAME, Bundle


def read_ids(bundle: Bundle) -> pa.Array:
    """The user's own ids, unpacked to a mapped temporary file; or else the nodes' numbers."""
    if IDS_NAME not in bundle.manifest.files:
        return pa.array(bundle.array("node_index"))
    with (
        pyarrow.parquet.ParquetFile(bundle.file(IDS_NAME), pre_buffer=False) as table,
        tempfile.TemporaryFile() as numbers,
        tempfile.TemporaryFile() as text,
    ):
        pieces = (batch.column(0) for batch in table.iter_batches(use_threads=False))
        if table.schema_arrow.types == [pa.int64()]:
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


def _mapped(file: IO[bytes]) -> NDArray[Any]:
    file.flush()
    return np.asarray(np.memmap(file, mode="r"))
