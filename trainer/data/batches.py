"""Batches, and how the next ones are made and copied over while the model works."""

import math
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trainer.data.rows import Rows

Tensors = tuple[Tensor, ...]
Prepare = Callable[..., Tensors]  # Scales what the bundle stores into what a model reads.
Plan = TypeVar("Plan")  # Says which rows or nodes a batch is to hold.


class Batch(NamedTuple):
    rows: Rows  # The bundle row behind each row of the model's output.
    tensors: Tensors
    labels: Tensor


def flattened(tensors: Tensors) -> Tensor:
    """A batch's hops and label hops side by side, as (batch, values)."""
    return torch.cat([tensor.flatten(1) for tensor in tensors], dim=1)


class Loader(Protocol):
    description: str  # Where the batches come from, for the user.

    def __call__(
        self, rows: Rows, batch_size: int, rng: np.random.Generator | None = None
    ) -> Iterator[Batch]:
        """Cover `rows` once: shuffled when `rng` is given, otherwise in a fixed order."""


def prefetch(
    plans: Iterator[Plan], build: Callable[[Plan], Batch], device: torch.device, threads: int
) -> Iterator[Batch]:
    """Each plan's batch, in order and on the device. With no threads, made when it is asked for."""
    if not threads:
        yield from (_moved(build(plan), device) for plan in plans)
        return
    stream = _side_stream(device) if device.type == "cuda" else None

    def make(planned: Future[Plan | None]) -> tuple[Batch, torch.Event | None] | None:
        if (plan := planned.result()) is None:
            return None
        if stream is None:
            return _moved(build(plan), device), None
        torch.cuda.set_device(device)  # A new thread starts on GPU 0, and would take memory there.
        with torch.cuda.stream(stream):
            return _moved(build(plan), device), stream.record_event()

    # One thread plans, so that the order and the random draws do not depend on timing.
    with ExitStack() as stack:
        if stream is not None:  # If it is given up early, what it reads must outlive its work.
            stack.callback(stream.synchronize)
        planner = stack.enter_context(ThreadPoolExecutor(1))
        builders = stack.enter_context(ThreadPoolExecutor(threads))

        def start() -> Future[tuple[Batch, torch.Event | None] | None]:
            return builders.submit(make, planner.submit(lambda: next(plans, None)))

        upcoming = deque(start() for _ in range(threads))
        while (made := upcoming.popleft().result()) is not None:
            upcoming.append(start())
            batch, copied = made
            if copied is not None:
                main = torch.cuda.current_stream(device)
                main.wait_event(copied)
                for tensor in (*batch.tensors, batch.labels):
                    tensor.record_stream(main)  # Or its memory could be reused while it is read.
            yield batch


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """Always the same one, as torch keeps a pool of freed memory for each."""
    return torch.cuda.Stream(device)


def _moved(batch: Batch, device: torch.device) -> Batch:
    # Only a copy from pinned memory can be left to run.
    overlaps = device.type == "cuda"
    *moved, labels = (t.to(device, non_blocking=overlaps) for t in (*batch.tensors, batch.labels))
    return Batch(batch.rows, tuple(moved), labels)


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    """A mapped file as a tensor on the device, with no whole copy of it on the way."""
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # Of read-only data.
        return torch.from_numpy(array).to(device)


class Buffers:
    """Host memory for batches, which is used again once nothing refers to it.

    Fresh pages cost more than filling them does. For CUDA the memory is pinned, and torch's own
    pool sees to it that a buffer waits for its copy to end.
    """

    def __init__(self, device: torch.device) -> None:
        self._is_pinned = device.type == "cuda"
        self._free: dict[int, list[NDArray[np.uint8]]] = {}

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Tensor:
        if self._is_pinned:
            return torch.empty(shape, dtype=getattr(torch, dtype.name), pin_memory=True)
        size_bytes = math.prod(shape) * dtype.itemsize
        capacity = 1 << size_bytes.bit_length()  # Pages that are never touched cost nothing.
        free = self._free.setdefault(capacity, [])
        try:
            memory = free.pop()
        except IndexError:
            memory = np.empty(capacity, np.uint8)
        array = memory[:size_bytes].view(dtype).reshape(shape)
        weakref.finalize(array, free.append, memory)  # The tensor's storage keeps `array` alive.
        return torch.from_numpy(array)
