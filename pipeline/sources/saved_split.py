"""Reads `split_dict.pt`, the pickle that OGB's saver writes, without torch."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.sources.archives import Bytes, zip_members
from pipeline.sources.pickles import SafeUnpickler, numbers, read_whole, unpickling

STORAGES = {"LongStorage": "<i8", "IntStorage": "<i4"}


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
    members = zip_members(source)
    problem = f"{source.name} cannot be read as lists of nodes named {', '.join(names)}"
    advice = f"Replace it with {', '.join(f'{name}.csv.gz' for name in names)}, one node a line."
    with unpickling(members.values(), problem, advice):
        loaded = _TorchUnpickler(members).load()
        vectors = [numbers(loaded[name]) for name in names]
        if any(vector.ndim != 1 or vector.dtype.kind == "b" for vector in vectors):
            raise ValueError("it holds other things")
    return vectors
