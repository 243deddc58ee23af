"""The memory budget. It decides how much runs at once, and never what a unit computes."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from hopmill.errors import InputError
from hopmill.sizes import format_bytes

# The interpreter, the libraries, and Numba while it compiles.
BASELINE_BYTES = 300_000_000
THREAD_BYTES = 10_000_000  # Its buffers for the disk, and its stack.
KEPT_BYTES = 32_000_000  # Freed memory that a thread may hold on to, where that is allowed.
# The share of the available memory that is the default budget. The rest caches files.
DEFAULT_SHARE = 0.75


class BudgetError(InputError):
    def __init__(self, memory_bytes: int, needed_bytes: int, advice: str | None = None) -> None:
        advice = advice or f"The least that works is --memory {format_bytes(needed_bytes)}."
        super().__init__(
            f"A memory budget of {format_bytes(memory_bytes)} is too small for this graph. {advice}"
        )
        self.needed_bytes = needed_bytes


@dataclass(frozen=True)
class Memory:
    """What a phase holds at its peak: once for all its tasks, and for each running task."""

    shared_bytes: int = 0
    task_bytes: int = 0
    # A few of its tasks may hold more than the others.
    large_tasks: int = 0
    large_task_bytes: int = 0

    @property
    def most_task_bytes(self) -> int:
        return max(self.task_bytes, self.large_task_bytes)


@dataclass(frozen=True)
class Budget:
    memory_bytes: int
    workers: int
    baseline_bytes: int = BASELINE_BYTES

    def peak_bytes(self, memory: Memory, workers: int) -> int:
        own_bytes = workers * (memory.task_bytes + THREAD_BYTES)
        own_bytes += min(workers, memory.large_tasks) * (memory.most_task_bytes - memory.task_bytes)
        return self.baseline_bytes + memory.shared_bytes + own_bytes

    def allows(self, memory: Memory, workers: int) -> bool:
        return self.peak_bytes(memory, workers) <= self.memory_bytes

    def workers_for(self, memory: Memory) -> int:
        """As many workers as fit."""
        if not self.allows(memory, 1):
            raise BudgetError(self.memory_bytes, self.peak_bytes(memory, 1))
        return max(count for count in range(1, self.workers + 1) if self.allows(memory, count))

    @property
    def most_threads(self) -> int:
        """Those beyond the workers compute while others wait for the disk."""
        return self.workers + (self.workers + 1) // 2

    def threads_for(self, memory: Memory) -> int:
        counts = range(self.workers_for(memory), self.most_threads + 1)
        return max(count for count in counts if self.allows(memory, count))


def return_freed_memory() -> None:
    """Have glibc hand each large block back when it is freed.

    By default it raises this threshold as it goes and keeps blocks of up to 32 MB for each thread,
    so that resident memory outgrows the memory in use.
    """
    _set_thresholds(1 << 20, 1 << 17)


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """For work that makes and frees a few megabytes at a time, as parsing does.

    Fresh pages would cost it a quarter of its time. Each of its tasks must count KEPT_BYTES.
    """
    _set_thresholds(KEPT_BYTES // 2, KEPT_BYTES)
    try:
        yield
    finally:
        return_freed_memory()


def _set_thresholds(own_mapping_bytes: int, kept_bytes: int) -> None:
    if platform.libc_ver()[0] == "glibc":
        glibc, trim_threshold, mmap_threshold = ctypes.CDLL(None), -1, -3
        glibc.mallopt(mmap_threshold, own_mapping_bytes)
        glibc.mallopt(trim_threshold, kept_bytes)
        glibc.malloc_trim(0)
