"""Memory that belongs to one process. It is filled when first used, and never sent to a worker."""

import math
import threading
import uuid
from collections.abc import Callable
from functools import partial
from typing import Any, Generic, ParamSpec, TypeVar
from weakref import WeakValueDictionary

from numpy.typing import DTypeLike, NDArray

from pipeline.engine.cores import locked
from pipeline.engine.direct import aligned_empty

T = TypeVar("T", covariant=True)
P = ParamSpec("P")


class _Slot:
    def __init__(self) -> None:
        self.lock, self.values = threading.Lock(), list[Any]()


# A cluster's worker gets a new copy of a Shared with each phase, and finds the old value here.
_slots: WeakValueDictionary[str, _Slot] = WeakValueDictionary()


class Shared(Generic[T]):
    """A value that all of a process's threads share, for as long as a phase refers to it.

    Planning only says how to make it, and so reads no data and takes no memory.
    """

    def __init__(self, make: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> None:
        self.__setstate__((uuid.uuid4().hex, partial(make, *args, **kwargs)))

    def get(self) -> T:
        with locked(self._slot.lock):
            if not self._slot.values:
                self._slot.values.append(self._make())
            value: T = self._slot.values[0]
        return value

    def __getstate__(self) -> tuple[str, Callable[[], T]]:
        return self._key, self._make

    def __setstate__(self, state: tuple[str, Callable[[], T]]) -> None:
        self._key, self._make = state
        self._slot = _slots.setdefault(self._key, _Slot())


class Workspace(threading.local):
    """Arrays that each thread uses again from unit to unit.

    Fresh memory must be cleared by the system first, which can cost as much as a pass over it.
    """

    def empty(self, name: str, shape: tuple[int, ...], dtype: DTypeLike, most: int) -> NDArray[Any]:
        """Valid until the name is used again. `most` values are reserved; few may be touched."""
        size = math.prod(shape)
        if name not in self.__dict__ or len(self.__dict__[name]) < size:
            self.__dict__[name] = aligned_empty(max(size, most), dtype)
        array: NDArray[Any] = self.__dict__[name][:size].reshape(shape)
        return array

    def __reduce__(self) -> tuple[type["Workspace"], tuple[()]]:
        return Workspace, ()
