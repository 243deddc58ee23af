"""The memory budget. It decides how much runs at once, and never what a unit computes."""

from dataclasses import dataclass

from hopmill.allocator import M_MMAP_THRESHOLD, M_TRIM_THRESHOLD, tune_malloc
from hopmill.errors import InputError
from hopmill.sizes import format_bytes

# The interpreter, the libraries, and Numba while it compiles.
BASELINE_BYTES = 300_000_000
THREAD_OVERHEAD_BYTES = 10_000_000  # Its buffers for the disk, and its stack.
KEPT_BYTES = 32_000_000  # Freed memory that a thread may hold on to, where that is allowed.
# The share of the available memory that is the default budget. The rest caches files.
DEFAULT_SHARE = 0.75


class BudgetError(InputError):
    def __init__(self, memory_bytes: int, needed_bytes: int, advice: str | None = None) -> None:
        advice = advice or f"The minimum that works is --memory {format_bytes(needed_bytes)}."
        super().__init__(
            f"A memory budget of {format_bytes(memory_bytes)} is too small for this graph. {advice}"
        )
        self.needed_bytes = needed_bytes


@dataclass(frozen=True)
class Memory:
    """What a phase holds at its peak: once for all its work, and for each piece that is running."""

    shared_bytes: int = 0
    work_bytes: int = 0
    # A few pieces may hold more than the others.
    large_work_count: int = 0
    large_work_bytes: int = 0

    @property
    def most_work_bytes(self) -> int:
        return max(self.work_bytes, self.large_work_bytes)


@dataclass(frozen=True)
class Budget:
    memory_bytes: int
    workers: int
    baseline_bytes: int = BASELINE_BYTES
    processes: int = 1  # On a cluster: how many have this much each.

    def peak_bytes(self, memory: Memory, workers: int) -> int:
        thread_bytes = workers * (memory.work_bytes + THREAD_OVERHEAD_BYTES)
        thread_bytes += min(workers, memory.large_work_count) * (
            memory.most_work_bytes - memory.work_bytes
        )
        return self.baseline_bytes + memory.shared_bytes + thread_bytes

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


def keep_freed_memory(keep: bool) -> None:
    """Tell glibc whether to hand each large block back to the system when it is freed.

    Left alone it keeps blocks of up to 32 MB for each thread, so that resident memory outgrows the
    memory in use. But parsing makes and frees a few megabytes at a time, and fresh pages would cost
    it a quarter of its time. So it may keep them, and counts KEPT_BYTES for each thread.
    """
    mapped_from, trimmed_from = (KEPT_BYTES // 2, KEPT_BYTES) if keep else (1 << 20, 1 << 17)
    tune_malloc({M_MMAP_THRESHOLD: mapped_from, M_TRIM_THRESHOLD: trimmed_from})
