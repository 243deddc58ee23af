"""Batches of hop sequences: streamed from the mapped files, or kept on the device."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Literal

import numpy as np
import torch

from hopmill.limits import available_memory_bytes, core_limit
from trainer.data.loaders import Batch, Loader, Prepare
from trainer.data.loaders.blocks import block_batches
from trainer.data.loaders.hop_files import HopFiles
from trainer.data.loaders.prefetch import prefetch
from trainer.data.rows import Rows, even_batches
from trainer.devices import Loading, should_keep

Shuffle = Literal["auto", "rows", "blocks"]

CACHED_SHARE_OF_MEMORY = 0.75  # Files that need more than this would evict one another's pages.
MAX_THREADS = 4
UPLOAD_BYTES = 1 << 23


def hop_loader(
    files: HopFiles,
    prepare: Prepare,
    reused: Rows | None = None,
    loading: Loading = "auto",
    shuffle: Shuffle = "auto",
) -> Loader:
    """`reused` are the only rows that will be asked for, again and again.

    Every way of loading gives the same batches.
    """
    in_blocks = shuffle == "blocks"
    if shuffle == "auto" and reused is not None:
        in_blocks = files.paged_bytes(reused) > CACHED_SHARE_OF_MEMORY * available_memory_bytes()
    threads = 0 if loading == "foreground" else min(core_limit(), MAX_THREADS)
    streamed = StreamedHops(files, prepare, threads, in_blocks, is_read_once=reused is None)
    if reused is None:
        return streamed
    is_kept = should_keep(len(reused) * files.decoded_row_bytes, files.device, loading)
    return KeptHops(streamed, reused) if is_kept else streamed


class StreamedHops:
    def __init__(
        self, files: HopFiles, prepare: Prepare, threads: int, in_blocks: bool, is_read_once: bool
    ) -> None:
        self.files, self._prepare, self._threads = files, prepare, threads
        self._in_blocks, self._is_read_once = in_blocks, is_read_once
        self.description = "read from the files" + (" in shuffled blocks" if in_blocks else "")

    def __call__(
        self, rows: Rows, batch_size: int, rng: np.random.Generator | None = None
    ) -> Iterator[Batch]:
        plans = self.plan(rows, batch_size, rng)
        for batch in prefetch(plans, self.files.gather, self.files.device, self._threads):
            if self._is_read_once and rng is None:  # Or the process would grow to the files' size.
                self.files.release()
            yield batch._replace(tensors=self._prepare(*self.files.decode(batch.tensors)))

    def plan(self, rows: Rows, batch_size: int, rng: np.random.Generator | None) -> Iterator[Rows]:
        if self._in_blocks and rng is not None:
            return block_batches(self.files, rows, batch_size, rng)
        return even_batches(rows, batch_size, rng)


class KeptHops:
    """Holds the rows as the model reads them, so that scaling too is done only once."""

    def __init__(self, streamed: StreamedHops, rows: Rows) -> None:
        self._plan, self._device = streamed.plan, streamed.files.device
        self.description = "kept in memory" if self._device.type == "cpu" else "kept on the device"
        self._places = np.argsort(rows)  # They are held in the order given.
        self._sorted_rows = rows[self._places]
        self._tensors: list[torch.Tensor] = []
        for batch in streamed(self._sorted_rows, max(UPLOAD_BYTES // streamed.files.row_bytes, 1)):
            pieces, places = (*batch.tensors, batch.labels), self._places_of(batch.rows)
            self._tensors = self._tensors or [p.new_empty(len(rows), *p.shape[1:]) for p in pieces]
            for whole, piece in zip(self._tensors, pieces, strict=True):
                whole.index_copy_(0, torch.from_numpy(places).to(self._device), piece)

    def __call__(
        self, rows: Rows, batch_size: int, rng: np.random.Generator | None = None
    ) -> Iterator[Batch]:
        plans = list(self._plan(rows, batch_size, rng))
        places, sizes = np.concatenate([*map(self._places_of, plans)]), [*map(len, plans)]
        batches: Iterable[Sequence[torch.Tensor]]
        if rng is None and (np.diff(places) == 1).all():  # So a split is scored without a copy.
            stretch = slice(places[0], places[-1] + 1)
            batches = zip(*(whole[stretch].split(sizes) for whole in self._tensors), strict=True)
        else:  # One copy of the places an epoch, as each would wait for the device.
            by_batch = torch.from_numpy(places).to(self._device).split(sizes)
            batches = ([whole.index_select(0, at) for whole in self._tensors] for at in by_batch)
        for plan, (*tensors, labels) in zip(plans, batches, strict=True):
            yield Batch(plan, tuple(tensors), labels)

    def _places_of(self, rows: Rows) -> Rows:
        return self._places[self._sorted_rows.searchsorted(rows)]
