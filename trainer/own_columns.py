"""A row's own features, before any hop, from either kind of bundle."""

import numpy as np
from numpy.typing import NDArray

from hopmill.bundle import Bundle
from trainer.batches import Rows, even_batches

PIECE_BYTES = 1 << 22  # Decoding float16 takes a few copies of what is read at once.


def row_bytes(bundle: Bundle) -> int:
    return 4 * len(bundle.manifest.feature_names)


def read_columns(bundle: Bundle, rows: Rows, names: list[str] | None = None) -> NDArray[np.float32]:
    """(rows, columns), for rows in ascending order. By default, of every column."""
    places = {name: place for place, name in enumerate(bundle.manifest.feature_names)}
    is_every = names is None or names == bundle.manifest.feature_names
    columns = slice(None) if is_every else [places[name] for name in names or ()]
    if bundle.manifest.kind == "hops":
        read, stored_rows = bundle.hop_reader("hop_0"), rows
    else:
        read, stored_rows = bundle.hop_reader("features"), bundle.array("node_index")[rows]
    width = len(bundle.manifest.feature_names if names is None else names)
    values, start = np.empty((len(rows), width), np.float32), 0
    for piece in even_batches(stored_rows, max(PIECE_BYTES // row_bytes(bundle), 1)):
        values[start : start + len(piece)] = read(piece)[:, columns]
        start += len(piece)
    return values
