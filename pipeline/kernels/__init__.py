"""Numba kernels: arrays in, arrays out. They know nothing of files, Dask or Zarr."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

from numba import njit

FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])


def kernel(function: FunctionT) -> FunctionT:
    """Compile to one thread that releases the GIL. Dask owns the threads."""
    try:
        return cast(FunctionT, njit(nogil=True, cache=True, error_model="numpy")(function))
    except RuntimeError:  # Numba found no folder that it may cache in.
        return cast(FunctionT, njit(nogil=True, error_model="numpy")(function))


def inlined(function: FunctionT) -> FunctionT:
    """For a few lines of a kernel's inner loop. A call would count references to their arrays."""
    return cast(FunctionT, njit(inline="always", error_model="numpy")(function))
