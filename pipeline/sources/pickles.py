"""Reads the arrays in a pickle without running it.

The pickle may name only a few constructors of arrays and containers. Each is answered with a
stand-in from this file, which does no more than copy bytes into an array of numbers.
"""

import io
import pickle
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hopmill.errors import InputError
from pipeline.sources.archives import Bytes, zip_members

MAX_PICKLE_BYTES = 100_000_000  # The whole pickle is held in memory.

STORAGES = {"LongStorage": "<i8", "IntStorage": "<i4"}


class _Dtype:
    def __init__(self, code: str, *_flags: object) -> None:
        if not re.fullmatch("[biuf][1248]", code):
            raise pickle.UnpicklingError(f"it holds an array of type {code}")
        self.code = code

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.code = (">" if state[1] == ">" else "<") + self.code


class _Array:
    def __init__(self, *_arguments: object) -> None:
        self.values: NDArray[Any] = np.empty(0, np.int64)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _version, shape, dtype, fortran_order, data = state
        data = data.encode("latin1") if isinstance(data, str) else data  # From Python 2.
        order: Any = "F" if fortran_order else "C"
        self.values = np.frombuffer(data, dtype.code).reshape(shape, order=order)


class SparseMatrix:
    """Stands for SciPy's CSR matrix."""

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        self.shape: tuple[int, int] = state["_shape"]
        self.indptr, self.indices, self.data = (
            numbers(state[key]) for key in ("indptr", "indices", "data")
        )


STAND_INS: dict[str, Callable[..., Any]] = {
    "numpy.core.multiarray._reconstruct": _Array,
    "numpy._core.multiarray._reconstruct": _Array,
    "numpy.ndarray": _Array,
    "numpy.dtype": _Dtype,
    "scipy.sparse.csr.csr_matrix": SparseMatrix,
    "scipy.sparse._csr.csr_matrix": SparseMatrix,
    "_codecs.encode": lambda text, _encoding: text.encode("latin1"),
    "__builtin__.bytes": lambda: b"",
    "__builtin__.list": list,
    "builtins.list": list,
    "collections.OrderedDict": dict,
    "collections.defaultdict": lambda _factory: {},
}


class SafeUnpickler(pickle.Unpickler):
    def __init__(self, file: Bytes) -> None:
        super().__init__(io.BytesIO(read_whole(file)), encoding="latin1")

    def find_class(self, module: str, name: str) -> Any:
        if (stand_in := STAND_INS.get(f"{module}.{name}")) is None:
            raise pickle.UnpicklingError(f"it names {module}.{name}")
        # A pickle can set attributes on what it is given, so it gets a copy that nothing else has.
        if isinstance(stand_in, type):
            return type(name, (stand_in,), {})
        return lambda *arguments: stand_in(*arguments)


def read_whole(file: Bytes) -> bytearray:
    file.check()
    return file.read(0, file.size)


@contextmanager
def unpickling(files: Iterable[Bytes], problem: str, advice: str = "") -> Iterator[None]:
    """Refuses files that are too large, and reports any failure in the block as bad input."""
    try:
        if sum(file.size for file in files) > MAX_PICKLE_BYTES:
            raise ValueError("it is over the limit of 100MB")
        yield
    except InputError:
        raise
    except Exception as error:  # A bad pickle can raise anything.
        raise InputError(f"{problem}: {error}. {advice}".strip()) from error


def numbers(loaded: Any) -> NDArray[Any]:
    """An unpickled array, or list of numbers, as an array."""
    if isinstance(loaded, list) and not all(isinstance(value, int | float) for value in loaded):
        raise ValueError("it holds other things")
    values = np.asarray(loaded.values if isinstance(loaded, _Array) else loaded)
    if values.dtype.kind not in "biuf":
        raise ValueError("it holds other things")
    return values


class _TorchUnpickler(SafeUnpickler):
    def __init__(self, members: dict[str, Bytes]) -> None:
        self._members = {name.partition("/")[2]: member for name, member in members.items()}
        super().__init__(self._members["data.pkl"])

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and name in STORAGES:
            return STORAGES[name]
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda storage, offset, size, stride, *_: storage[offset :: stride[0]][: size[0]]
        return super().find_class(module, name)

    def persistent_load(self, pid: Any) -> NDArray[Any]:
        _, dtype, key, *_ = pid
        return np.frombuffer(read_whole(self._members[f"data/{key}"]), dtype)


def read_saved_split(source: Bytes, names: list[str]) -> list[NDArray[Any]]:
    """Reads `split_dict.pt`, the pickle that OGB's saver writes, without torch."""
    members = zip_members(source)
    problem = f"{source.name} cannot be read as lists of nodes named {', '.join(names)}"
    advice = f"Replace it with {', '.join(f'{name}.csv.gz' for name in names)}, one node a line."
    with unpickling(members.values(), problem, advice):
        loaded = _TorchUnpickler(members).load()
        vectors = [numbers(loaded[name]) for name in names]
        if any(vector.ndim != 1 or vector.dtype.kind == "b" for vector in vectors):
            raise ValueError("it holds other things")
    return vectors
