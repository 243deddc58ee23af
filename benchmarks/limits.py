"""What this machine's memory and disk can do at best, to hold the stages' rates against.

python -m benchmarks.limits
"""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from benchmarks.harness import scratch
from hopmill.limits import core_limit
from pipeline.engine.direct import read_at, write_at

SIZE_BYTES = 2**31


def rate(work) -> str:
    seconds = []
    for _ in range(3):
        started = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - started)
    return f"{SIZE_BYTES / min(seconds) / 1e9:.1f} GB/s"


def main() -> None:
    with scratch(needed_gb=3) as folder, ThreadPoolExecutor(core_limit()) as pool:
        values = np.ones(SIZE_BYTES // 8, np.uint64)
        parts = np.array_split(values, core_limit())
        paths = [folder / str(index) for index in range(len(parts))]

        def write(path, part) -> None:
            with path.open("wb") as file:
                write_at(path, 0, part.nbytes, [part])
                os.fsync(file.fileno())

        print("reading memory:", rate(lambda: list(pool.map(np.bitwise_or.reduce, parts))))
        print("writing the disk:", rate(lambda: list(pool.map(write, paths, parts))))
        print(
            "reading the disk:",
            rate(lambda: list(pool.map(read_at, paths, [0] * len(parts), parts))),
        )


if __name__ == "__main__":
    main()
