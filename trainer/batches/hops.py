"""Batches of hop sequences: streamed from the mapped files, or kept on the device."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Literal

import numpy as np
import torch

from hopmill.limits import available_memory_bytes, core_limit
from trainer.batches import Batch, Batches, Prepare, Rows, even_batches
from trainer.batches.blocks import block_batches
from trainer.batches.hop_files import HopFiles
from trainer.batches.loading import load
from trainer.config import Loading
from trainer.devices import should_keep

Shuffle = Literal["auto", "rows", "blocks"]

CACHED_SHARE_OF_MEMORY = 0.75  # Files that need more than this would evict one another's pages.
MAX_THREADS = 4
UPLOAD_BYTES = 1 << 23


def hop_batches(
    files: HopFiles,
    prepare: Prepare,
    device: torch.device,
    reused: Rows | None = None,
    loading: Loading = "auto",
    shuffle: Shuffle = "auto",
) -> Batches:
    """`reused` are the rows that will be asked for again and again, and no others then are.

    Every way of loading gives the same batches.
    """
    in_blocks = shuffle == "blocks"
    if shuffle == "auto" and reused is not None:
        in_blocks = files.paged_bytes(reused) > CACHED_SHARE_OF_MEMORY * available_memory_bytes()
    threads = 0 if loading == "foreground" else min(core_limit(), MAX_THREADS)
    streamed = StreamedHops(files, prepare, device, threads, in_blocks, reused is None)
    if reused is not None and should_keep(len(reused) * files.decoded_row_bytes, device, loading):
        return KeptHops(streamed, reused)
    return streamed


class StreamedHops:
    def __init__(
        self,
        files: HopFiles,
        prepare: Prepare,
        device: torch.device,
        threads: int,
        in_blocks: bool,
        is_read_once: bool,
    ) -> None:
        self.files, self.device = files, device
        self._prepare, self._threads, self._in_blocks = prepare, threads, in_blocks
        self._is_read_once = is_read_once
        self.description = "read from the files" + " in shuffled blocks" * in_blocks

    def __call__(
        self, rows: Rows, batch_size: int, rng: np.random.Generator | None = None
    ) -> Iterator[Batch]:
        plans = self.plan(rows, batch_size, rng)
        for batch in load(plans, self.files.gather, self.device, self._threads):
            if self._is_read_once and rng is None:  # Or the process would grow to the files' size.
                self.files.release()
            yield batch._replace(inputs=self._prepare(*self.files.decode(batch.inputs)))

    def plan(self, rows: Rows, batch_size: int, rng: np.random.Generator | None) -> Iterator[Rows]:
        if self._in_blocks and rng is not None:
            return block_batches(self.files, rows, batch_size, rng)
        return even_batches(rows, batch_size, rng)


class KeptHops:
    """Holds the rows as the model's layers read them, so that scaling too is done only once."""

    def __init__(self, streamed: StreamedHops, rows: Rows) -> None:
        self._plan, self._device = streamed.plan, streamed.device
        self.description = "kept in memory" if self._device.type == "cpu" else "kept on the device"
        self._places = np.argsort(rows)  # They are held in the order given.
        self._sorted_rows = rows[self._places]
        self._tensors: list[torch.Tensor] = []
        for batch in streamed(self._sorted_rows, max(UPLOAD_BYTES // streamed.files.row_bytes, 1)):
            pieces, places = (*batch.inputs, batch.labels), self._places_of(batch.rows)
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
            batches = ([whole.index_select(0, own) for whole in self._tensors] for own in by_batch)
        for plan, (*inputs, labels) in zip(plans, batches, strict=True):
            yield Batch(plan, tuple(inputs), labels)

    def _places_of(self, rows: Rows) -> Rows:
        return self._places[self._sorted_rows.searchsorted(rows)]
