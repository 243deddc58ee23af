"""Arrays that each thread of a phase uses again from task to task.

Fresh memory must be cleared by the system first, which can cost as much as a pass over it.
"""

import math
import threading
from typing import Any

from numpy.typing import DTypeLike, NDArray

from pipeline.engine.direct import aligned_empty


class Workspace(threading.local):
    def empty(self, name: str, shape: tuple[int, ...], dtype: DTypeLike, most: int) -> NDArray[Any]:
        """Good until the name is used again. `most` values are reserved, and few may be touched."""
        size = math.prod(shape)
        if name not in self.__dict__ or len(self.__dict__[name]) < size:
            self.__dict__[name] = aligned_empty(max(size, most), dtype)
        array: NDArray[Any] = self.__dict__[name][:size].reshape(shape)
        return array
