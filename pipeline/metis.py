"""METIS in a child process, since it can crash or hang. This module is both sides."""

import io
import os
import signal
import subprocess
import sys
from importlib.util import find_spec
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hopmill.errors import HopmillError, InputError

# Measured at about 95 bytes an entry in the child, to which the parent's copies add.
BYTES_PER_ENTRY = 130
BYTES_PER_NODE = 200
CHILD_BYTES = 50_000_000
CORE_SECONDS_PER_ENTRY = 1e-6
SMALL_ENTRIES = 3_000_000  # Up to this size, both of its methods are tried.


def check_installed() -> None:
    if find_spec("pymetis") is None:
        raise InputError(
            "partition needs pymetis, which has no wheel for Linux on Arm and so is not installed "
            "there. `pip install pymetis` builds it, with a C++ compiler. The hops do not need it: "
            "for those alone, give --stage neighbor2seq."
        )


def peak_bytes(nodes: int, entries: int) -> int:
    return CHILD_BYTES + nodes * BYTES_PER_NODE + entries * BYTES_PER_ENTRY


def part_graph(
    indptr: NDArray[Any], indices: NDArray[Any], parts: int, seed: int, **weights: NDArray[Any]
) -> NDArray[np.int32]:
    """Each node's part. The graph must be symmetric, without loops. Weights: vweights, eweights."""
    nodes = len(indptr) - 1
    if parts >= nodes:
        return np.arange(nodes, dtype=np.int32)
    request = io.BytesIO()
    arrays: dict[str, Any] = {"indptr": indptr, "indices": indices, **weights}
    np.savez(request, options=[parts, seed], **arrays)
    # -P keeps the working folder, which may hold anything, out of the child's imports.
    search_path = os.pathsep.join(filter(None, sys.path))
    child = subprocess.run(
        [sys.executable, "-P", "-m", __name__],
        input=request.getbuffer(),
        capture_output=True,
        env=os.environ | {"PYTHONPATH": search_path, "OPENBLAS_NUM_THREADS": "1"},
    )
    if child.returncode:
        reason = child.stderr.decode(errors="replace").strip().splitlines()[-1:]
        if child.returncode < 0:
            reason.append(signal.strsignal(-child.returncode) or "a signal")
        raise HopmillError(
            f"METIS failed ({'; '.join(reason)}). Try another partition.seed or partition.method, "
            "or fewer partition.parts."
        )
    return np.frombuffer(child.stdout, np.int32).copy()


def _serve() -> None:
    import pymetis

    # METIS prints its complaints on standard output.
    reply = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    with np.load(io.BytesIO(sys.stdin.buffer.read())) as request:
        arrays = {name: request[name].astype(np.int64) for name in request.files}
    del request
    (parts, seed), indptr, indices = map(arrays.pop, ("options", "indptr", "indices"))
    # The child ends itself if it hangs, so that it does even when the parent has been killed.
    signal.alarm(600 + len(indices) // 50_000)
    graph, results = pymetis.CSRAdjacency(indptr, indices), []
    # The k-way method is the faster, but cuts far more when parts have only dozens of nodes.
    for recursive in (False, True) if len(indices) < SMALL_ENTRIES else (False,):
        options = pymetis.Options(seed=seed.item() + 1)  # C's srand takes 0 for 1.
        results.append(
            pymetis.part_graph(parts.item(), graph, recursive=recursive, options=options, **arrays)
        )
    # The one that fills the most parts, and then the smaller cut.
    best = min(results, key=lambda result: (-len(set(result.vertex_part)), result.edge_cuts))
    with reply:
        reply.write(np.asarray(best.vertex_part, np.int32).tobytes())


if __name__ == "__main__":
    _serve()
