"""Reads `split_dict.pt`, the pickle that OGB's saver writes, without torch and without running it.

The pickle may name only the few constructors of arrays and tensors. Each is answered with a
stand-in from this file that copies bytes into a vector of integers.
"""

import io
import pickle
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hopmill.errors import InputError
from pipeline.sources.archives import Bytes, zip_members

MAX_PICKLE_BYTES = 100_000_000  # About 10 million nodes. The whole pickle is held in memory.
STORAGES = {"LongStorage": "<i8", "IntStorage": "<i4"}


class ArrayTable:
    """One column that is already in memory."""

    columns = 1
    sequential = False

    def __init__(self, name: str, values: NDArray[Any]) -> None:
        self.name, self.rows, self._values = name, len(values), values

    def read_bytes(self, rows: int) -> int:
        return 4 * self._values.nbytes

    def read(self, start: int, stop: int) -> NDArray[Any]:
        return self._values[start:stop, None]

    def place(self, row: int) -> str:
        return f"{self.name}, entry {row}"


class _Dtype:
    def __init__(self, code: str, *_flags: object) -> None:
        self.code = {"i8": "i8", "i4": "i4", "u8": "u8", "u4": "u4", "f8": "f8"}[code]

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.code = (">" if state[1] == ">" else "<") + self.code


class _Array:
    def __init__(self, *_arguments: object) -> None:
        self.values: NDArray[Any] = np.empty(0, np.int64)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _version, _shape, dtype, _fortran_order, data = state
        self.values = np.frombuffer(data, dtype.code)


def _tensor(
    storage: NDArray[Any], offset: int, size: tuple[int], stride: tuple[int], *_rest: object
) -> NDArray[Any]:
    return storage[offset :: stride[0]][: size[0]]


STAND_INS: dict[tuple[str, str], Callable[..., Any]] = {
    ("numpy.core.multiarray", "_reconstruct"): _Array,
    ("numpy._core.multiarray", "_reconstruct"): _Array,
    ("numpy", "ndarray"): _Array,
    ("numpy", "dtype"): _Dtype,
    ("_codecs", "encode"): lambda text, _encoding: text.encode("latin1"),
    ("__builtin__", "bytes"): lambda: b"",
    ("collections", "OrderedDict"): dict,
    ("torch._utils", "_rebuild_tensor_v2"): _tensor,
}


class _Unpickler(pickle.Unpickler):
    def __init__(self, members: dict[str, Bytes]) -> None:
        self._members = {name.partition("/")[2]: member for name, member in members.items()}
        super().__init__(io.BytesIO(self._content("data.pkl")))

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and name in STORAGES:
            return STORAGES[name]
        if (module, name) not in STAND_INS:
            raise pickle.UnpicklingError(f"it names {module}.{name}")
        return STAND_INS[module, name]

    def persistent_load(self, pid: Any) -> NDArray[Any]:
        _, dtype, key, *_ = pid
        return np.frombuffer(self._content(f"data/{key}"), dtype)

    def _content(self, name: str) -> bytearray:
        self._members[name].check()
        return self._members[name].read(0, self._members[name].size)


def read_saved_split(source: Bytes, names: list[str]) -> list[ArrayTable]:
    members = zip_members(source)
    try:
        if sum(member.size for member in members.values()) > MAX_PICKLE_BYTES:
            raise ValueError("it is over the limit of 100MB")
        loaded = _Unpickler(members).load()
        vectors = [np.asarray(getattr(loaded[name], "values", loaded[name])) for name in names]
        if any(vector.ndim != 1 or vector.dtype.kind not in "iuf" for vector in vectors):
            raise ValueError("it holds other things")
    except InputError:
        raise
    except Exception as error:  # A bad pickle can raise anything.
        raise InputError(
            f"{source.name} cannot be read as lists of nodes named {', '.join(names)}: {error}. "
            f"Replace it with {', '.join(f'{name}.csv.gz' for name in names)}, one node a line."
        ) from error
    return [
        ArrayTable(f"{source.name}[{name!r}]", vector)
        for name, vector in zip(names, vectors, strict=True)
    ]
