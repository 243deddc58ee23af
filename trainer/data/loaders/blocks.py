"""Shuffling for files that are larger than memory, where a random row would cost a disk read.

Blocks of consecutive rows are taken in a random order, a window of them at a time, and the rows are
shuffled within the window. Each block is then read from the disk once an epoch, in one request.
"""

from collections.abc import Iterator

import numpy as np

from trainer.data.loaders.hop_files import HopFiles
from trainer.data.rows import Rows, even_batches

BLOCK_BYTES = 1 << 17  # In the widest file. Linux may read no more than this ahead at a time.
WINDOW_BYTES = 1 << 28  # Two are cached at once: the one in use, and the next.


def block_batches(
    files: HopFiles, rows: Rows, batch_size: int, rng: np.random.Generator
) -> Iterator[Rows]:
    block_rows = max(BLOCK_BYTES // files.widest_row_bytes, 1)
    window_blocks = max(WINDOW_BYTES // (block_rows * files.row_bytes), 1)

    rows = np.sort(rows)
    in_order = np.split(rows, np.flatnonzero(np.diff(rows // block_rows)) + 1)
    blocks = [in_order[index] for index in rng.permutation(len(in_order))]
    windows = [
        rng.permutation(np.concatenate([blocks[index] for index in window]))
        for window in np.array_split(np.arange(len(blocks)), -(-len(blocks) // window_blocks))
    ]
    starts = np.cumsum([0, *map(len, blocks[:-1])])
    position, fetched = max(map(len, windows)), 0
    for batch in even_batches(np.concatenate(windows), batch_size):
        position += len(batch)
        due = int(np.searchsorted(starts, position))
        for block in blocks[fetched:due]:
            files.read_ahead(int(block[0]), int(block[-1]) + 1)
        fetched = due
        yield batch
