"""Sets Arrow up for a process that has a memory budget."""

import sys

import pyarrow as pa


class _WithoutPandas:
    @staticmethod
    def find_spec(name: str, *_: object) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name)


def set_up() -> None:
    # Arrow's own pool keeps what it frees, which the budget could not account for.
    pa.set_memory_pool(pa.system_memory_pool())
    # On its first use Arrow imports pandas, which takes 50 MB and longer than reading a small
    # graph. So pandas is hidden for that first use. Arrow still finds it for a data frame.
    sys.meta_path.insert(0, finder := _WithoutPandas())
    try:
        pa.array([])
    finally:
        sys.meta_path.remove(finder)
