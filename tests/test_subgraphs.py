"""The subgraphs bundle against SciPy and a dense linear solve."""

import itertools
import os
import shutil
import signal
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.commands import Hopmill, digests, ran
from tests.support.graphs import flip_byte, random_graph, read_csv_graph, real_folder, tiny_graph
from tests.support.oracle import assert_subgraphs_match
from tests.test_hops import odd_graphs
from tests.test_resume import LARGER, failing_after, receipts, stop_in

NO_COARSE = {"coarsen.enabled": False}


@pytest.mark.parametrize("name", ["cora", "humloc"])
def test_real_graphs(subgraphs, name):
    folder = real_folder(name)
    report = subgraphs.run(folder, settings={"store.chunk_bytes": "1MiB"})["stages"]
    graph, bundle = read_csv_graph(folder), subgraphs.bundle(name)
    assert_subgraphs_match(bundle, graph)
    with_coarse = (np.load(bundle / "ppr_nodes.npy") >= graph.nodes).any(axis=1)
    assert report["ppr"]["lists_with_coarse_nodes"] == with_coarse.sum() > 0.9 * len(with_coarse)
    assert report["coarsen"]["coarse_edges"] == len(np.load(bundle / "coarse_edges.npy"))


@settings(max_examples=30)
@given(
    graph=odd_graphs(),
    data=st.data(),
    alpha=st.sampled_from([0.15, 0.02, 1.0]),
    epsilon=st.sampled_from([1e-4, 0.05, 1e-9]),
    coarse=st.sampled_from([True, True, False]),
)
def test_odd_graphs(graph, data, alpha, epsilon, coarse):
    choices = {
        "partition.parts": st.integers(1, min(graph.nodes, 12)),
        "partition.method": st.sampled_from(["metis", "multilevel"]),
        "ppr.top_k": st.sampled_from([8, 1, 200]),
        "ppr.rows": st.sampled_from(["split", "all"]),
        "csr.direction": st.sampled_from(["undirected", "in"]),
    }
    chosen = data.draw(st.fixed_dictionaries(choices))
    chosen |= {"ppr.alpha": alpha, "ppr.epsilon": epsilon, "coarsen.enabled": coarse}
    with tempfile.TemporaryDirectory() as folder:
        hopmill = Hopmill(Path(folder) / "root", "ppr")
        hopmill.run(graph.write_binary(Path(folder) / "toy"), settings=chosen)
        assert_subgraphs_match(hopmill.bundle(), graph, alpha, epsilon, coarse)


def test_a_hub_is_pushed_and_a_large_coarse_node_is_listed(subgraphs, tmp_path):
    """Both have more than 1 / epsilon neighbours, and more than the first hash table holds."""
    star = tiny_graph([(0, leaf) for leaf in range(1, 20_000)], np.ones(20_000))
    star.splits = {"train": [0], "valid": [1], "test": []}
    chosen = {"partition.parts": 1, "store.chunk_bytes": "1MiB", "ppr.top_k": 3}
    subgraphs.run(star.write_binary(tmp_path / "toy"), settings=chosen)
    nodes, scores = (np.load(subgraphs.bundle() / f"ppr_{x}.npy") for x in ("nodes", "scores"))
    assert nodes.tolist() == [[0, 1, 2], [1, 0, 20_000]]
    expected = [[0.15, *[0.15 * 0.85 / 20_000] * 2], [0.15, *[0.15 * 0.85 / 2] * 2]]
    np.testing.assert_allclose(scores, expected, rtol=1e-6)


def test_a_smaller_epsilon_makes_smaller_units(subgraphs):
    def units(epsilon):
        chosen = {"store.chunk_bytes": "16MiB", "ppr.epsilon": epsilon}
        plan = subgraphs.pipeline("plan", "synthetic:demo", settings=chosen)["stages"]["ppr"]
        assert plan["seconds"] / plan["units_total"] < 5
        return plan["units_total"]

    assert units(1e-8) > 10 * units(1e-4)


def test_a_list_stays_in_its_component_and_pads_with_minus_one(subgraphs, tmp_path):
    graph = tiny_graph([(1, 2), (2, 4)], np.arange(6))
    subgraphs.run(graph.write_csv(tmp_path / "toy"), settings=NO_COARSE | {"ppr.top_k": 4})
    nodes, scores = (np.load(subgraphs.bundle() / f"ppr_{x}.npy") for x in ("nodes", "scores"))
    for node in (0, 3, 5):
        assert (nodes[node].tolist(), scores[node].tolist()) == ([node, -1, -1, -1], [1, 0, 0, 0])
    for node in (1, 2, 4):
        assert sorted(nodes[node]) == [-1, 1, 2, 4]


@pytest.mark.parametrize("edges", [[(0, 1)], []])
@pytest.mark.parametrize("parts", ["auto", 2, 5])
def test_every_stage_keeps_all_of_five_nearly_isolated_nodes(subgraphs, tmp_path, edges, parts):
    graph = tiny_graph(edges, np.arange(5))
    raw = graph.write_csv(tmp_path / "toy")
    subgraphs.invoke("pipeline", "run", "--dataset", raw, "--set", f"partition.parts={parts}")
    assert_subgraphs_match(subgraphs.bundle(), graph)
    assert len(np.load(subgraphs.bundle().with_name("hops") / "hop_3.npy")) == 5


def test_another_partition_seed_redoes_only_what_depends_on_it(subgraphs, raw, tmp_path):
    both, seed = ("--stage", "ppr", "--stage", "neighbor2seq"), {"partition.seed": 1}
    subgraphs.run(raw, *both)
    states = subgraphs.states(raw, *both, settings=seed)
    stale = [name for name, state in states.items() if state == "stale"]
    assert ran(subgraphs.run(raw, *both, settings=seed)) == stale == ["partition", "coarsen", "ppr"]
    (fresh := Hopmill(tmp_path / "fresh", "ppr")).run(raw, settings=seed)
    assert digests(subgraphs.bundle()) == digests(fresh.bundle())


def test_labels_direction_and_coarse_nodes_leave_the_partition_alone(subgraphs, graph, raw):
    subgraphs.run(raw)
    assert ran(subgraphs.run(raw, "--variant", "plain", settings=NO_COARSE)) == ["ppr"]
    graph.labels = (graph.labels + 1) % 3
    assert ran(subgraphs.run(graph.write_csv(raw))) == ["ingest", "ppr"]
    directed = {"csr.direction": "in", "store.keep_bytes": 0}
    assert ran(subgraphs.run(raw, settings=directed)) == ["csr", "csr_undirected"]
    assert not list(subgraphs.store().glob("ingest/edges/[0-9]*"))


def test_sigkill_in_partition_and_in_ppr(tmp_path, monkeypatch):
    monkeypatch.setitem(LARGER, "partition.method", "multilevel")
    raw = random_graph(0, nodes=6000, edges=60_000, targets=6000).write_binary(tmp_path / "toy")
    calm, killed = (Hopmill(tmp_path / name, "ppr") for name in ("calm", "killed"))
    calm.run(raw, settings=LARGER)
    kept = {}
    for workers, stage in enumerate(["partition", "ppr"], start=1):
        assert stop_in(killed, raw, stage, signal.SIGKILL, "--workers", workers)[1] == -9
        assert killed.states(raw, settings=LARGER)[stage] == "partial"
        kept[stage] = receipts(killed, stage)
    killed.run(raw, settings=LARGER)
    assert all(kept[stage].items() <= receipts(killed, stage).items() for stage in kept)
    assert digests(killed.bundle()) == digests(calm.bundle())


def test_a_failure_at_each_rename_after_the_partition(tmp_path, monkeypatch):
    raw = random_graph(0, nodes=40, edges=90, features=3).write_binary(tmp_path / "toy")
    start, calm, hopmill = (Hopmill(tmp_path / name, "ppr") for name in "abc")
    start.run(raw, "--stage", "partition")
    calm.run(raw)
    for calls in itertools.count():
        shutil.rmtree(hopmill.root, ignore_errors=True)
        shutil.copytree(start.root, hopmill.root)
        with monkeypatch.context() as patch:
            patch.setattr(os, "replace", failing_after(calls, os.replace, OSError()))
            if not isinstance(hopmill.run(raw, status=None), str):
                break
        hopmill.run(raw)
        assert digests(hopmill.bundle()) == digests(calm.bundle())
    assert calls > 40


def test_a_graph_damaged_between_two_runs_is_not_pushed_on(subgraphs, graph, raw, monkeypatch):
    from pipeline.kernels import ppr

    with monkeypatch.context() as patch:
        patch.setattr(ppr, "top_scores", failing_after(1, ppr.top_scores, OSError()))
        subgraphs.run(raw, status=1)
    flip_byte(next(subgraphs.root.glob("toy/bundles/.partial-*/indices.npy")), -1)
    flip_byte(subgraphs.store() / "partition" / "part" / "0", 0)
    subgraphs.run(raw)
    assert_subgraphs_match(subgraphs.bundle(), graph)
