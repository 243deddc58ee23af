"""The rows that `--like` carries to an export with no labels: id, split, training label and fold.

A run keeps them as a Parquet file, since its bundle may be replaced. They are read from either.
"""

from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from hopmill.bundle import IDS_NAME, NO_FOLD, NO_LABEL, Bundle, Split
from hopmill.columns import KnownNodes
from hopmill.errors import InputError
from hopmill.files import replacing

GROUP_ROWS, GROUP_VALUES = 1 << 16, 1 << 20  # At most. A row group is read whole.
READER_BYTES = 16 * GROUP_VALUES
FINGERPRINT_KEY = b"hopmill.fingerprint"


class KnownRows(NamedTuple):
    """Each as the bundle has it, except that only a training row has its label."""

    id: pa.Array
    split: NDArray[np.int8]
    label: NDArray[Any]
    fold: NDArray[np.int8]


def save_known_nodes(bundle: Bundle, path: Path) -> None:
    """Writes nothing if the bundle's nodes have no ids."""
    if (known := bundle.manifest.known_nodes) is None:
        return
    step = max(min(GROUP_ROWS, GROUP_VALUES // known.label_columns), 1)
    groups = (
        _as_table(_from_bundle(bundle, start, start + step)) for start in range(0, known.rows, step)
    )
    first = next(groups)
    schema = first.schema.with_metadata({FINGERPRINT_KEY: known.fingerprint})
    with replacing(path) as file, pq.ParquetWriter(file, schema, write_page_checksum=True) as out:
        out.write_table(first)
        for group in groups:
            out.write_table(group)


def verify_known_nodes(known: KnownNodes) -> None:
    """A bundle's files are checked whole. A run's file is checked as it is read."""
    if known.path is not None and known.path.is_dir():
        bundle = Bundle(known.path)
        bundle.verify(bundle.manifest.known_nodes_files)


def read_known_nodes(known: KnownNodes, start: int, stop: int) -> KnownRows:
    """It keeps nothing open or mapped, so any thread or process may call it."""
    assert known.path is not None
    if known.path.is_dir():
        held = (bundle := Bundle(known.path)).manifest.known_nodes
        if held is None or held.fingerprint != known.fingerprint:
            raise InputError(f"{known.path} has been replaced meanwhile. Repeat the command.")
        return _from_bundle(bundle, start, stop)
    try:
        with pq.ParquetFile(known.path, page_checksum_verification=True) as file:
            if (file.metadata.metadata or {}).get(FINGERPRINT_KEY) != known.fingerprint.encode():
                raise ValueError("it is of another run")
            return _from_table(_read_rows(file, start, stop))
    except (OSError, ValueError, pa.ArrowException) as error:
        raise InputError(
            f"{known.path} cannot be read, or is damaged: {error}. Copy the run again, or give "
            "--like the bundle that it trained on."
        ) from error


def _from_bundle(bundle: Bundle, start: int, stop: int) -> KnownRows:
    ids = _read_rows(pq.ParquetFile(bundle.file(IDS_NAME)), start, stop)["id"].combine_chunks()
    split, labels = (np.array(bundle.array(name)[start:stop]) for name in ("split", "labels"))
    labels[split != Split.TRAIN] = np.nan if bundle.manifest.is_regression else NO_LABEL
    folds = np.full(len(split), NO_FOLD, np.int8)
    if bundle.manifest.label_hops:
        folds[:] = bundle.array("label_fold")[start:stop]
    return KnownRows(ids, split, labels, folds)


def _as_table(rows: KnownRows) -> pa.Table:
    labels = pa.array(rows.label.ravel())
    if rows.label.ndim > 1:
        labels = pa.FixedSizeListArray.from_arrays(labels, rows.label.shape[1])
    return pa.table(rows._asdict() | {"label": labels})


def _from_table(table: pa.Table) -> KnownRows:
    ids, split, labels, folds = (table[name].combine_chunks() for name in KnownRows._fields)
    if pa.types.is_fixed_size_list(labels.type):
        labels = labels.flatten().to_numpy().reshape(-1, labels.type.list_size)
    return KnownRows(ids, split.to_numpy(), np.asarray(labels), folds.to_numpy())


def _read_rows(file: pq.ParquetFile, start: int, stop: int) -> pa.Table:
    def pieces() -> Iterator[pa.Table]:
        sizes = [file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)]
        for group, end in enumerate(accumulate(sizes)):
            if max(start, first := end - sizes[group]) < min(stop, end):
                rows = file.read_row_group(group, use_threads=False)
                yield rows[max(start - first, 0) : stop - first]

    return pa.concat_tables(pieces())
