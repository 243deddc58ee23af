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
# Its time is quadratic in the components: a million isolated nodes take it many minutes.
MAX_COMPONENTS = 10_000
BALLAST_PER_PART = 32
USUAL_LARGEST_PART = 1.03  # Times the mean, as METIS has it for its k-way method.

Arrays = dict[str, NDArray[Any]]  # A graph, by the names of its arrays.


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
    indptr: NDArray[Any],
    indices: NDArray[Any],
    parts: int,
    seed: int,
    largest_part: float = USUAL_LARGEST_PART,
    **weights: NDArray[Any],
) -> NDArray[np.int32]:
    """Each node's part. The graph must be symmetric, without loops. Weights: vweights, eweights."""
    from pipeline.kernels.labels import label_components  # The child should not load Numba.

    graph, nodes = {"indptr": indptr, "indices": indices, **weights}, len(indptr) - 1
    if nodes > MAX_COMPONENTS:
        components = label_components(indptr, indices)
        if np.count_nonzero(components == np.arange(nodes)) > MAX_COMPONENTS:
            packed, numbers = _with_ballast(graph, components, BALLAST_PER_PART * parts)
            return np.take(_ask_child(packed, parts, seed, largest_part), numbers)
    return _ask_child(graph, parts, seed, largest_part)


def _with_ballast(
    graph: Arrays, components: NDArray[Any], most: int
) -> tuple[Arrays, NDArray[Any]]:
    """Pack the small components into about `most` heavy nodes that have no edges, or fewer.

    Returns that graph, and each node's number in it.
    """
    degrees = np.diff(graph["indptr"])
    node_weights = graph.get("vweights", np.ones_like(degrees))
    ballast_weight = max(node_weights.sum() // most, 1)
    component_weights = np.bincount(components, node_weights).astype(np.int64)
    is_small = component_weights <= ballast_weight
    ballast = (component_weights * is_small).cumsum() // ballast_weight
    is_kept = ~is_small[components]
    # The nodes that are kept come first, in their order.
    groups = np.where(is_kept, np.arange(len(degrees)), len(degrees) + ballast[components])
    numbers = np.unique(groups, return_inverse=True)[1]

    kept_entries = is_kept.repeat(degrees)
    packed = {
        "indptr": np.append(0, np.bincount(numbers, degrees * is_kept).astype(np.int64).cumsum()),
        "indices": numbers[graph["indices"][kept_entries]],
        "vweights": np.bincount(numbers, node_weights).astype(np.int64),
    }
    if "eweights" in graph:
        packed["eweights"] = graph["eweights"][kept_entries]
    return packed, numbers


def _ask_child(graph: Arrays, parts: int, seed: int, largest_part: float) -> NDArray[np.int32]:
    nodes = len(graph["indptr"]) - 1
    if parts >= nodes:
        return np.arange(nodes, dtype=np.int32)
    request = io.BytesIO()
    arrays: dict[str, Any] = graph
    np.savez(request, options=[parts, seed, round(1000 * (largest_part - 1))], **arrays)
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
    parts, seed, excess_per_mille = arrays.pop("options").tolist()
    indptr, indices = arrays.pop("indptr"), arrays.pop("indices")
    # The child ends itself if it hangs, so that it does even when the parent has been killed.
    signal.alarm(600 + len(indices) // 50_000)
    graph, results = pymetis.CSRAdjacency(indptr, indices), []
    # The k-way method is the faster, but cuts far more when parts have only dozens of nodes.
    for recursive in (False, True) if len(indices) < SMALL_ENTRIES else (False,):
        options = pymetis.Options(seed=seed + 1)  # C's srand takes 0 for 1.
        if not recursive:  # There, the excess of each bisection would add up.
            options.ufactor = excess_per_mille
        results.append(
            pymetis.part_graph(parts, graph, recursive=recursive, options=options, **arrays)
        )
    # The one that fills the most parts, and then the smaller cut.
    best = min(results, key=lambda result: (-len(set(result.vertex_part)), result.edge_cuts))
    with reply:
        reply.write(np.asarray(best.vertex_part, np.int32).tobytes())


if __name__ == "__main__":
    _serve()
