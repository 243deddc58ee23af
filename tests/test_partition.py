"""Both methods, on ordinary graphs and on those that trouble METIS."""

import shutil
import signal
import subprocess

import numpy as np
import pymetis
import pytest
import zarr

from pipeline import metis
from pipeline.kernels import partition as kernels
from pipeline.sources.synthetic import SyntheticSource
from pipeline.stages.partition import multilevel
from tests.support.commands import Hopmill, ran
from tests.support.graphs import random_graph, read_csv_graph, real_folder, tiny_graph
from tests.support.oracle import adjacency, assert_bundle_matches, assert_subgraphs_match
from tests.test_resume import failing_after

METHODS = ["metis", "multilevel"]


def partition(hopmill, raw, *options, chunk_bytes=2048, more=None, **chosen):
    settings = {f"partition.{key}": value for key, value in chosen.items()} | (more or {})
    settings["store.chunk_bytes"] = chunk_bytes
    report = hopmill.run(raw, "--name", "toy", "--stage", "partition", *options, settings=settings)
    part = zarr.open_array(hopmill.store() / "partition" / "part", mode="r")[:]
    return report["stages"]["partition"], part


def cut_of(matrix, part):
    rows, columns = matrix.nonzero()
    return np.mean(part[rows] != part[columns])


def metis_cut(matrix, parts):
    graph = pymetis.CSRAdjacency(matrix.indptr, matrix.indices)
    return cut_of(matrix, np.asarray(pymetis.part_graph(parts, graph).vertex_part))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("name", ["cora", "photo"])
def test_the_cut_and_the_balance_are_good_and_as_reported(hopmill, name, method):
    report, part = partition(
        hopmill, real_folder(name), chunk_bytes="256KiB", parts=20, method=method
    )
    matrix, sizes = adjacency(read_csv_graph(real_folder(name)), "undirected"), np.bincount(part)
    assert report["cut"] == pytest.approx(cut_of(matrix, part))
    assert report["balance"] == pytest.approx(sizes.max() / sizes.mean())
    assert report["parts"] == len(sizes) == 20
    assert report["balance"] <= 1.1
    assert report["cut"] <= 1.2 * metis_cut(matrix, 20)


@pytest.mark.parametrize("shape", ["communities", "grid", "dust"])
def test_multilevel_merges_clusters_until_metis_can_take_them(
    hopmill, tmp_path, monkeypatch, shape
):
    """With limits lowered so far that 10,000 nodes need merging and sampling as 100M do."""
    graph, square = random_graph(0, nodes=10_000, features=1), np.arange(10_000).reshape(100, 100)
    graph.edges = {
        "communities": SyntheticSource("synthetic:demo,nodes=10000").graph.edges.read(0, 10**6),
        "grid": np.vstack(
            [np.stack([a[1:], a[:-1]], -1).reshape(-1, 2) for a in (square, square.T)]
        ),
        "dust": square.reshape(-1, 2)[::2],
    }[shape]
    sizes, part_graph = [], metis.part_graph
    monkeypatch.setattr(multilevel, "MAX_CLUSTERS", 300)
    monkeypatch.setattr(multilevel, "MOST_SAMPLED_EDGES", 3000)
    monkeypatch.setattr(
        metis, "part_graph", lambda *a, **k: sizes.extend(map(len, a[:2])) or part_graph(*a, **k)
    )
    raw = graph.write_binary(tmp_path / "toy")
    report, _ = partition(hopmill, raw, chunk_bytes="128KiB", parts=8, method="multilevel")
    assert sizes[0] <= 301
    assert sizes[1] <= 2 * 3300
    assert report["balance"] <= 1.1
    assert report["cut"] <= 1.15 * metis_cut(adjacency(graph, "undirected"), 8) + 0.025


@pytest.mark.parametrize("method", METHODS)
def test_a_directed_graph_with_loops_and_isolated_nodes(tmp_path, method):
    graph = random_graph(0, nodes=300, edges=500)
    graph.edges = np.vstack([np.sort(graph.edges % 280), [(n, n) for n in range(0, 300, 7)]])
    raw, directed = graph.write_csv(tmp_path / "toy"), {"csr.direction": "out"}
    parts = []
    for workers, seed in [(1, 0), (3, 0), (2, 1)]:
        hopmill = Hopmill(tmp_path / f"root{workers}")
        options = {"more": directed, "parts": 5, "method": method, "seed": seed}
        parts.append(partition(hopmill, raw, "--workers", workers, **options)[1])
    assert parts[0].shape == (300,)
    assert set(parts[0]) == set(range(5))
    assert parts[0].tolist() == parts[1].tolist() != parts[2].tolist()
    assert ran(hopmill.run(raw, settings=directed)) == ["neighbor2seq"]
    assert_bundle_matches(hopmill.bundle(), graph, "out")


@pytest.mark.parametrize("method", METHODS)
def test_a_star_leaves_no_empty_coarse_node(subgraphs, tmp_path, method):
    star = tiny_graph([(0, leaf) for leaf in range(1, 40)], np.arange(40))
    raw, chosen = star.write_csv(tmp_path / "toy"), {"partition.method": method}
    stages = subgraphs.run(raw, settings=chosen | {"partition.parts": 16})["stages"]
    assert_subgraphs_match(subgraphs.bundle(), star)
    used = len(set(np.load(subgraphs.bundle() / "part.npy")))
    assert stages["coarsen"]["coarse_nodes"] == stages["partition"]["parts"] == used
    assert stages["partition"]["empty_parts"] == 16 - used
    message = subgraphs.run(raw, settings=chosen | {"partition.parts": 41}, status=2)
    assert "is 41, and the graph has only 40 nodes" in message


def test_an_overfull_part_gives_up_nodes_even_without_neighbours():
    labels, sizes = np.zeros(10, np.uint8), np.array([10, 0, 0])
    moves, no_edges = np.empty((10, 3), np.int32), (np.zeros(11, int), np.empty(0, np.int32))
    assert kernels.propose_moves(*no_edges, 0, labels, sizes, 4, np.uint64(0), moves)[0] == 10
    kernels.apply_moves(moves, 0, 1, 4, labels, sizes)
    assert sizes.tolist() == np.bincount(labels).tolist() == [4, 4, 2]


def test_multilevel_resumes_from_its_last_finished_pass(hopmill, tmp_path, monkeypatch):
    raw, chosen = (
        "synthetic:demo,nodes=2000",
        {"chunk_bytes": "32KiB", "method": "multilevel", "parts": 8},
    )
    whole, expected = partition(Hopmill(tmp_path / "calm"), raw, **chosen)
    with monkeypatch.context() as patch:
        patch.setattr(kernels, "propose_moves", failing_after(8, kernels.propose_moves, OSError()))
        with pytest.raises(AssertionError, match="Finished work is kept"):
            partition(hopmill, raw, **chosen)
    resumed, part = partition(hopmill, raw, "--workers", 1, **chosen)
    assert resumed["units_reused"] > 30
    assert resumed["units_reused"] + resumed["units_run"] == whole["units_run"]
    np.testing.assert_array_equal(part, expected)
    kept = {path.parent.name for path in hopmill.store().glob("partition/*/[0-9]*")}
    assert kept == {"part"}


def test_multilevel_reads_a_graph_of_communities_only_a_few_times(hopmill):
    raw, chosen = "synthetic:demo,nodes=8000,edges=160000", {"method": "multilevel", "parts": 4}
    report, _ = partition(hopmill, raw, chunk_bytes="16MiB", **chosen)
    assert len(list(hopmill.store().glob("partition/receipts/scan*"))) <= 7
    assert report["cut"] < 0.2  # The share of the edges that are drawn at random.


def test_metis_is_spared_small_components_and_leaves_them_whole(monkeypatch):
    """Its time is quadratic in their number."""
    nodes, rng = 30_000, np.random.default_rng(0)
    ring = rng.permutation(nodes)[:6000]
    others = np.setdiff1d(np.arange(nodes), ring)[:8000]
    edges = np.vstack([np.stack([ring, np.roll(ring, 1)], axis=1), others.reshape(-1, 2)])
    matrix = adjacency(tiny_graph(edges, np.ones(nodes)), "undirected")
    asked, ask = [], metis._ask_child
    monkeypatch.setattr(metis, "_ask_child", lambda *a: asked.append(a[0]) or ask(*a))
    part = metis.part_graph(matrix.indptr, matrix.indices, 10, 0)
    assert len(asked[0]["vweights"]) <= len(ring) + 10 * metis.BALLAST_PER_PART
    assert np.bincount(part).max() <= 1.05 * nodes / 10
    assert (part[others[::2]] == part[others[1::2]]).all()
    assert (part[ring] != np.roll(part[ring], 1)).sum() <= 20


def test_a_repair_that_gives_other_parts_is_built_on_afresh(subgraphs, graph, raw, monkeypatch):
    """As when the lost parts were made by another version."""
    chosen = {"partition.method": "multilevel", "partition.parts": 3, "store.chunk_bytes": "1MiB"}
    subgraphs.run(raw, settings=chosen)
    before = np.load(subgraphs.bundle() / "part.npy")
    shutil.rmtree(subgraphs.store() / "partition")
    monkeypatch.setattr(
        metis, "part_graph", lambda indptr, *_, **__: np.arange(len(indptr) - 1) % 3
    )
    assert ran(subgraphs.run(raw, settings=chosen)) == ["partition", "coarsen", "ppr"]
    assert (np.load(subgraphs.bundle() / "part.npy") != before).any()
    assert_subgraphs_match(subgraphs.bundle(), graph)


def test_a_crash_of_metis_is_an_error_and_not_the_end_of_the_process(hopmill, raw, monkeypatch):
    run = subprocess.run
    crash = f"import os; os.kill(os.getpid(), {signal.SIGKILL:d})"
    monkeypatch.setattr(subprocess, "run", lambda a, **k: run([a[0], "-c", crash], **k))
    assert "METIS failed (Killed" in hopmill.run(raw, "--stage", "partition", status=1)


def test_without_pymetis_only_partition_is_refused(hopmill, small_graph, toy, monkeypatch):
    monkeypatch.setattr("pipeline.metis.find_spec", lambda _: None)
    monkeypatch.setattr("pipeline.jobs.run_log.LIBRARIES", ["numpy", "not-installed"])
    raw = small_graph.write_csv(toy)
    assert "pip install pymetis" in hopmill.run(raw, "--stage", "ppr", status=2)
    assert set(hopmill.states(raw).values()) == {"missing"}
    hopmill.run(raw)
