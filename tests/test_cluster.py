"""`--scheduler` gives the bundles that threads give, whatever happens to the workers."""

import itertools
import os
import shutil
from collections import Counter

import pytest

from pipeline.cluster import driver, executor, worker
from tests.support.bank import Bank
from tests.support.cluster import running_cluster
from tests.support.commands import (
    BOTH_BUNDLES,
    SMALL_CHUNKS,
    Hopmill,
    assignments,
    bundle_digests,
    digests,
)
from tests.support.event_logs import Log
from tests.support.graphs import flip_byte, random_graph, set_line
from tests.support.oracle import assert_bundle_matches
from tests.support.tables import Tables
from tests.test_stops import wait_until
from tests.test_weights import assert_matches_scipy, with_amounts

# Each worker notes the features that it reads.
PRELOAD = """
import functools, inspect, os
from pipeline.engine.arrays import StoredArray

read = inspect.unwrap(StoredArray.read)  # Dask runs this file twice.

@functools.wraps(read)
def noting(self, block, lane=0, **keywords):
    if self.name == "features":
        with open("loads", "a") as file:
            print(os.getpid(), block, lane, file=file)
    return read(self, block, lane, **keywords)

StoredArray.read = noting
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    (folder / "noting.py").write_text(PRELOAD)
    with running_cluster(folder) as cluster:
        cluster.loads = folder / "loads"
        for memory in ("2GB", "3GB"):
            cluster.add_worker("--preload", "noting.py", memory=memory)
        cluster.wait_for(2)
        yield cluster


@pytest.mark.parametrize("case", ["ogb", "tables", "types", "edges alone"])
def test_every_stage_gives_the_same_bytes(cluster, hopmill, graph, tmp_path, monkeypatch, case):
    monkeypatch.chdir(tmp_path)
    chosen, tables = {"partition.method": "multilevel", "csr.direction": "in"}, Tables.of(graph)
    if case == "ogb":
        graph.write_binary(tmp_path / "toy")
    elif case == "tables":
        labels = tables.nodes[["id", "label"]][::-1]
        labels.to_csv(tables.write(tmp_path / "toy", "csv.gz") / "labels.csv", index=False)
        chosen = {"inductive": True, "ingest.edge_counts": True, "neighbor2seq.dtype": "float16"}
        chosen |= {"neighbor2seq.label_hops": 2, "neighbor2seq.label_folds": 2}
    elif case == "types":
        Bank.random(accounts=40, payments=100).write(tmp_path / "toy")
        chosen = {"inductive": True, "store.chunk_bytes": 8192}
    else:
        Tables(None, tables.edges).write(tmp_path / "toy")
    (threads := Hopmill(tmp_path / "threads")).run("./toy", *BOTH_BUNDLES, settings=chosen)
    hopmill.run("./toy", *BOTH_BUNDLES, "--scheduler", cluster.address, settings=chosen)
    assert bundle_digests(hopmill) == bundle_digests(threads)
    assert hopmill.problems() == {}


def test_each_worker_takes_columns_of_its_own_through_the_hops(cluster, hopmill, toy):
    cluster.loads.write_text("")
    graph, large = random_graph(0, 600, 3000, features=64), {"store.keep_bytes": 0}
    raw = graph.write_binary(toy, compressed=False)
    hopmill.run(raw, "--scheduler", cluster.address, settings=large)
    assert_bundle_matches(hopmill.bundle(), graph)
    loads = [line.split() for line in cluster.loads.read_text().splitlines()]
    assert set(Counter((block, lane) for _, block, lane in loads).values()) == {1}
    assert len({(pid, lane) for pid, _, lane in loads}) == 4
    assert not any(hopmill.store().glob("neighbor2seq/hop*-others"))


def test_timed_rows_give_the_same_bytes(cluster, hopmill, toy, tmp_path):
    Log.random(0, ("pays", "knows"), edges=400, rows=5).with_users().write(toy)
    chosen = {"store.lost_seconds": 0, "neighbor2seq.half_lives": 3, "neighbor2seq.hops": 1}
    (threads := Hopmill(tmp_path / "threads")).run(toy, settings=chosen)
    hopmill.run(toy, "--scheduler", cluster.address, settings=chosen)
    assert digests(hopmill.bundle()) == digests(threads.bundle())
    now = "--like", threads.bundle(), "--set", "ingest.score_now=true", "--variant", "now"
    threads.run(toy, *now)
    hopmill.run(toy, *now, "--scheduler", cluster.address)
    assert digests(hopmill.bundle(variant="now")) == digests(threads.bundle(variant="now"))


def test_weights_give_the_same_bytes(cluster, hopmill, graph, toy, tmp_path):
    weighted, chosen = with_amounts(graph), {"inductive": True, "store.keep_bytes": 0}
    (threads := Hopmill(tmp_path / "threads")).run(weighted.write(toy), settings=chosen)
    hopmill.run(toy, "--scheduler", cluster.address, settings=chosen)
    assert bundle_digests(hopmill) == bundle_digests(threads)
    assert_matches_scipy(hopmill.bundle(), weighted)


def test_a_worker_that_has_lost_its_slab_starts_it_again(cluster, hopmill, graph, raw, monkeypatch):
    """As one does that is restarted at the same address."""
    submit, links = executor._Tasks.submit, itertools.count()

    def forgetful(self, tag, task, arguments, *rest):
        if task is worker.run_link and arguments[1] and next(links) in (3, 6):
            self._cluster.client.run(worker.unload, workers=[tag])
        return submit(self, tag, task, arguments, *rest)

    monkeypatch.setattr(executor._Tasks, "submit", forgetful)
    job = ["--dataset", raw, "--stage", hopmill.stage, "--scheduler", cluster.address]
    said = hopmill.invoke("pipeline", "run", *job, *assignments(SMALL_CHUNKS)).stderr
    assert said.count("another takes its work") == 2
    assert_bundle_matches(hopmill.bundle(), graph)


def test_the_budget_is_the_smallest_workers(cluster, hopmill, raw):
    planned = hopmill.pipeline("plan", raw, "--scheduler", cluster.address)
    assert (planned["memory_budget_bytes"], planned["workers"]) == (1.5e9, 2)
    message = hopmill.run("synthetic:papers100M", "--scheduler", cluster.address, status=2)
    assert "A memory budget of 1.5GB is too small" in message


def test_bad_input_and_damage_reach_the_command(cluster, hopmill, graph, raw, tmp_path):
    options = ["--scheduler", cluster.address]
    set_line(raw / "raw/edge.csv.gz", 301, "5,120")
    assert "edge.csv.gz, line 301: node 120 is outside" in hopmill.run(raw, *options, status=2)
    hopmill.run(graph.write_csv(raw), *options)
    expected = bundle_digests(hopmill)
    shutil.rmtree(hopmill.bundle())
    flip_byte(hopmill.store() / "ingest/features/1.1", 2)
    (hopmill.store() / "neighbor2seq/hop3-lane1-targets/1.0").unlink()
    hopmill.run(raw, *options)
    flip_byte(hopmill.bundle() / "hop_1.npy", -1)
    hopmill.run(raw, *options)
    assert bundle_digests(hopmill) == expected
    hopmill.run(raw, *options, settings={"neighbor2seq.hops": 2})
    assert_bundle_matches(hopmill.bundle(), graph, hops=2)


def test_workers_die_and_join_in_mid_run(hopmill, tmp_path):
    raw = random_graph(0, nodes=20_000, edges=300_000, targets=3000).write_binary(tmp_path / "toy")
    chosen = {"store.chunk_bytes": "64KiB", "store.keep_bytes": 0}
    (threads := Hopmill(tmp_path / "threads")).run(raw, *BOTH_BUNDLES, settings=chosen)

    def has_receipts(stage):
        return lambda: len(list(hopmill.store().glob(f"{stage}/receipts/[!.]*"))) > 20

    with running_cluster(tmp_path / "cluster") as cluster:
        first, second = cluster.add_worker(), cluster.add_worker()
        cluster.wait_for(2)
        job = ["--dataset", raw, *BOTH_BUNDLES, *assignments(chosen)]
        process = hopmill.start("pipeline", "run", *job, "--scheduler", cluster.address)
        wait_until(has_receipts("ingest"), process)
        first.kill()
        wait_until(has_receipts("neighbor2seq"), process)
        second.kill()  # For a while there is no worker at all.
        cluster.add_worker()
        said = process.communicate(timeout=300)[1]
        assert process.returncode == 0, said
        assert bundle_digests(hopmill) == bundle_digests(threads)

        shutil.rmtree(hopmill.root)
        process = hopmill.start("pipeline", "run", *job, "--scheduler", cluster.address)
        wait_until(has_receipts("csr"), process)
        cluster.scheduler.kill()
        said = process.communicate(timeout=120)[1]
    assert (process.returncode, "has gone" in said, "Traceback" in said) == (1, True, False), said
    assert hopmill.run(raw, *BOTH_BUNDLES, settings=chosen)["stages"]["ingest"]["units_run"] == 0
    assert bundle_digests(hopmill) == bundle_digests(threads)


def test_a_cluster_that_cannot_be_used(hopmill, raw, tmp_path, monkeypatch):
    monkeypatch.setattr(driver, "CONNECT_TIMEOUT_S", 1)
    nobody = ["--scheduler", "tcp://127.0.0.1:9"]
    assert "No Dask scheduler answers" in hopmill.run(raw, *nobody, status=1)
    assert "no --scratch" in hopmill.run(raw, *nobody, "--scratch", tmp_path, status=2)
    monkeypatch.setattr(driver, "CONNECT_TIMEOUT_S", 30)
    monkeypatch.setattr(driver, "WORKERLESS_S", 0.5)
    with running_cluster(tmp_path / "cluster") as cluster:
        assert "no running worker" in hopmill.run(raw, "--scheduler", cluster.address, status=1)
    assert not os.path.lexists(hopmill.root)
