"""Rows of a hops bundle's files, as tensors, and an order of them that suits a disk."""

import mmap
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from hopmill import half
from hopmill.bundle import Bundle
from trainer.data.batches import Batch, Buffers, Tensors
from trainer.data.rows import Rows, even_batches

BLOCK_BYTES = 1 << 17  # In the widest file. Linux may read no more than this ahead at a time.
WINDOW_BYTES = 1 << 28  # Two are cached at once: the one in use, and the next.


class HopFiles:
    """The files stay mapped, as mapping their pages again would cost as much as reading them."""

    def __init__(
        self, bundle: Bundle, hops: Sequence[int], label_hops: int, device: torch.device
    ) -> None:
        names = [f"hop_{hop}" for hop in hops], [f"label_hop_{n + 1}" for n in range(label_hops)]
        stacks = {"hops": names[0], "label_hops": names[1], "mass": ["hop_mass"]}
        if label_hops and bundle.manifest.is_regression:
            stacks["label_scale"] = ["label_scale"]
        if "column_exponent.npy" in bundle.manifest.files:
            for key, files in zip(("hops", "label_hops"), names, strict=True):
                stacks[f"{key}_exponent"] = [f"{name}_exponent" for name in files]
            self._by_column = torch.tensor(bundle.array("column_exponent"), device=device)
        self._stacks = {
            key: list(map(bundle.mapped, files)) for key, files in stacks.items() if files
        }
        self._files = [file for stack in self._stacks.values() for file in stack]
        self.device, self._hops = device, slice(hops[0], hops[-1] + 1)
        self._labels, self._buffers = bundle.array("labels"), Buffers(device)
        self.row_bytes = sum(file.values.strides[0] for file in self._files)
        self.widest_row_bytes = max(file.values.strides[0] for file in self._files)

    def gather(self, rows: Rows) -> Batch:
        """The rows as stored, on the host, by one read a file. `decode` takes it from there."""
        stacks = [[file.values for file in stack] for stack in self._stacks.values()]
        tensors = []
        for arrays in (*stacks, [self._labels]):
            shape = (len(arrays), len(rows), *arrays[0].shape[1:])
            tensors.append(self._buffers.empty(shape, arrays[0].dtype))
            for array, out in zip(arrays, tensors[-1].numpy(), strict=True):
                # With mode="raise", take goes through a buffer of the same size.
                array.take(rows, axis=0, out=out, mode="clip")
        return Batch(rows, tuple(tensors[:-1]), tensors[-1][0])

    def decode(self, gathered: Tensors) -> Tensors:
        """The hops, (batch, hops, features); their mass, (batch, hops); and any label hops.

        A regression's label hops are followed by their scale, (batch, 2).
        """
        stored = dict(zip(self._stacks, gathered, strict=True))
        hops, label_hops = stored["hops"], stored.get("label_hops")
        if "hops_exponent" in stored:
            hops = half.decode(hops, stored["hops_exponent"], self._by_column, torch)
            if label_hops is not None:
                label_hops = half.decode(label_hops, stored["label_hops_exponent"], None, torch)
        labels = [] if label_hops is None else [label_hops.transpose(0, 1)]
        if "label_scale" in stored:
            labels.append(stored["label_scale"][0])
        return hops.transpose(0, 1), stored["mass"][0, :, self._hops], *labels

    def paged_bytes(self, rows: Rows) -> int:
        """About what the system must cache to serve these rows, whose pages hold others too."""
        page_rows = max(mmap.PAGESIZE // self.widest_row_bytes, 1)
        return len(np.unique(rows // page_rows)) * page_rows * self.row_bytes

    def read_ahead(self, start_row: int, stop_row: int) -> None:
        for file in self._files:
            file.read_ahead(start_row, stop_row)

    def release(self) -> None:
        """Unmap the pages that were read. They stay in the system's cache, while it has room."""
        for file in self._files:
            file.memory.madvise(mmap.MADV_DONTNEED)


def block_batches(
    files: HopFiles, rows: Rows, batch_size: int, rng: np.random.Generator
) -> Iterator[Rows]:
    """Shuffling for files that are larger than memory, where a random row would cost a disk read.

    Blocks of consecutive rows are taken in a random order, a window of them at a time, and the rows
    are shuffled within the window. Each block is then read once an epoch, in one request.
    """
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
