"""Starting Arrow quickly."""

import sys

import pyarrow as pa


class _WithoutPandas:
    @staticmethod
    def find_spec(name: str, *_: object) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name)


def start_without_pandas() -> None:
    """On its first use Arrow imports pandas, which takes 50 MB and longer than a small job does.

    So pandas is hidden for that first use. Arrow still finds it for a data frame.
    """
    sys.meta_path.insert(0, finder := _WithoutPandas())
    try:
        pa.array([])
    finally:
        sys.meta_path.remove(finder)
