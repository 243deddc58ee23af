"""The budget, and the limits that its default follows."""

import os
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pydantic import ByteSize, TypeAdapter

from hopmill import limits
from tests.support.commands import BOTH_BUNDLES, Hopmill, assignments
from tests.support.graphs import random_graph
from tests.support.tables import write_files

GB = 10**9
# A process's peak counts that of the one it was forked from, so a small one has to start it.
PRINT_PEAK = """
import resource, subprocess, sys
subprocess.run([sys.executable, "-m", "pipeline", *sys.argv[1:]], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024)
"""


def peak_and_least_budget(hopmill, dataset, chosen, cache=None):
    if sys.platform != "linux":
        pytest.skip("ru_maxrss is in KiB only on Linux")
    hopmill.is_plain, chosen = False, chosen | {"store.chunk_bytes": "16MiB"}
    least = hopmill.least_budget(dataset, settings=chosen)
    options = [
        "--dataset",
        dataset,
        "--root",
        hopmill.root,
        "--memory",
        least,
        "--stage",
        hopmill.stage,
    ]
    peak_bytes = subprocess.check_output(
        [sys.executable, "-c", PRINT_PEAK, "run", *options, *assignments(chosen)],
        # With an empty cache, compiling counts too.
        env=os.environ | ({"NUMBA_CACHE_DIR": str(cache)} if cache else {}),
    )
    return int(peak_bytes), TypeAdapter(ByteSize).validate_python(least)


def test_the_least_budget_holds_with_features_larger_than_it(hopmill, tmp_path):
    dataset = "synthetic:products,nodes=500000,edges=4000000,features=256,targets=9000"
    chosen = {"neighbor2seq.operator": "symmetric"}
    peak_bytes, budget_bytes = peak_and_least_budget(hopmill, dataset, chosen, tmp_path / "cold")
    assert peak_bytes <= budget_bytes < 500_000 * 256 * 4


def test_the_least_budget_holds_with_label_columns_larger_than_it(hopmill):
    dataset = "synthetic:papers100M,nodes=400000,edges=800000,features=1,classes=400"
    chosen = {"neighbor2seq.label_hops": 2, "neighbor2seq.label_folds": 2}
    peak_bytes, budget_bytes = peak_and_least_budget(hopmill, dataset, chosen)
    assert peak_bytes <= budget_bytes < 400_000 * 400 * 4


def test_the_least_budget_holds_for_subgraphs(subgraphs, tmp_path):
    dataset = "synthetic:products,nodes=200000,targets=9000"
    peak_bytes, budget_bytes = peak_and_least_budget(subgraphs, dataset, {}, tmp_path / "cold")
    assert peak_bytes <= budget_bytes


def test_the_least_budget_holds_beside_an_unused_column_of_long_text(hopmill, tmp_path):
    rows = np.arange(70_000)
    notes = pa.DictionaryArray.from_arrays(rows * 0, ["words " * 1700])
    raw = write_files(tmp_path / "toy", edges_csv="source,target\n0,1\n")
    table = pa.table({"id": rows, "x": rows % 7, "notes": notes})
    pq.write_table(table, raw / "nodes.parquet", store_schema=False)  # So it is read as plain text.
    peak_bytes, budget_bytes = peak_and_least_budget(hopmill, raw, {})
    assert peak_bytes <= budget_bytes < 600_000_000


def test_the_least_budget_holds_with_the_widest_text(hopmill, tmp_path):
    graph = random_graph(0, nodes=40, features=100_000)
    graph.features = (graph.features > 0).astype(int)
    raw = graph.write_csv(tmp_path / "toy")
    peak_bytes, budget_bytes = peak_and_least_budget(hopmill, raw, {})
    assert peak_bytes <= budget_bytes


PRINT_PRIVATE_MEMORY = """
import ctypes, re, sys
from pathlib import Path
from trainer.cli import main
from trainer.training.loop import Loop

run_epoch = Loop.run_epoch

def measured(*arguments, **keywords):
    run_epoch(*arguments, **keywords)
    ctypes.CDLL(None).malloc_trim(0)  # What glibc keeps of freed batches varies by tens of MB.
    print(re.search(r"RssAnon:\\s*(\\d+)", Path("/proc/self/status").read_text())[1], file=log)

Loop.run_epoch = measured
small, large, *options = sys.argv[1:]
for root in (small, large):  # In one process, as importing torch takes longer than training.
    with open(Path(root, "log"), "w") as log:
        main(["fit", "--root", root, *options], standalone_mode=False)
"""


def test_the_trainers_private_memory_follows_the_batch_and_not_the_bundle(tmp_path):
    if sys.platform != "linux":
        pytest.skip("RssAnon is Linux's")
    chosen = {
        "store.chunk_bytes": "16MiB",
        "neighbor2seq.hops": 0,
        "ppr.top_k": 2,
        "ppr.epsilon": 0.1,
    }
    roots = {nodes: tmp_path / str(nodes) for nodes in (4000, 60_000)}
    for nodes, root in roots.items():
        dataset = f"synthetic:papers100M,nodes={nodes},edges={nodes},targets={nodes},features=1024"
        Hopmill(root).run(dataset, *BOTH_BUNDLES, settings=chosen)
    training = {"epochs": 4, "hidden": 4, "batch_size": 512, "scored_nodes": 512}
    bundle_bytes = 60_000 * 1024 * 4
    for model, loading in (("conv", "foreground"), ("conv", "background"), ("seignn", "auto")):
        options = [*roots.values(), "--model", model, *assignments(training | {"loading": loading})]
        subprocess.run([sys.executable, "-c", PRINT_PRIVATE_MEMORY, *options], check=True)
        logs = ((root / "log").read_text().split() for root in roots.values())
        small, large = ([1024 * int(line) for line in log] for log in logs)
        assert max(large) - max(small) < bundle_bytes / 4, (model, loading)
        assert large[-1] - large[0] < bundle_bytes / 8, (model, loading)


def test_a_budget_too_small_is_refused_before_any_work(hopmill, raw):
    assert "The minimum that works is --memory" in hopmill.run(raw, "--memory", "1MB", status=2)
    assert set(hopmill.states(raw).values()) == {"missing"}


@pytest.fixture
def host(tmp_path, monkeypatch):
    """A host of 64 GB and 32 cores, and a function that puts this process in a cgroup."""
    memory = SimpleNamespace(total=64 * GB, available=60 * GB)
    monkeypatch.setattr(limits.psutil, "virtual_memory", lambda: memory)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(32), raising=False)
    monkeypatch.setattr(limits, "PROC", tmp_path)
    for name in [name for name in os.environ if name.startswith("SLURM_")]:
        monkeypatch.delenv(name)

    def join(version, files, mounted="/"):
        groups = "0::/jobs/1" if version == 2 else "4:memory:/jobs/1\n3:cpu,cpuacct:/jobs/1"
        kinds = ["cgroup2 none rw"] if version == 2 else ["cgroup x memory", "cgroup x cpu,cpuacct"]
        mounts = (f"30 20 0:5 {mounted} {tmp_path}/fs rw shared:4 - {kind}\n" for kind in kinds)
        (tmp_path / "cgroup").write_text(groups)
        (tmp_path / "mountinfo").write_text("".join(mounts))
        (tmp_path / "fs/jobs/1").mkdir(parents=True)
        for name, content in files.items():
            (tmp_path / "fs" / name).write_text(f"{content}\n")

    return join


@pytest.mark.parametrize(
    ("version", "files", "mounted"),
    [
        (2, {"jobs/1/memory.max": 2 * GB}, "/"),
        (2, {"jobs/1/memory.max": "max", "jobs/memory.max": 2 * GB}, "/"),
        (1, {"jobs/1/memory.limit_in_bytes": 2**63, "jobs/memory.limit_in_bytes": 2 * GB}, "/"),
        (1, {"memory.limit_in_bytes": 2 * GB}, "/jobs/1"),
    ],
)
def test_a_cgroup_bounds_the_budget(hopmill, raw, host, version, files, mounted):
    host(version, files, mounted)
    assert GB < hopmill.pipeline("plan", raw)["memory_budget_bytes"] < 2 * GB
    lines = hopmill.invoke("pipeline", "run", "--dataset", raw, "--memory", "8GB").stderr.split(
        "\n"
    )
    assert "8GB is more than this process's limit of 2GB" in lines[0]
    assert "budget 1.5GB" in lines[1]


@pytest.mark.parametrize(
    ("version", "files", "cores"),
    [
        (2, {"jobs/cpu.max": "250000 100000"}, 3),
        (2, {"jobs/1/cpu.max": "max 100000"}, 32),
        (1, {"jobs/cpu.cfs_quota_us": 400000, "jobs/cpu.cfs_period_us": 100000}, 4),
        (1, {"jobs/cpu.cfs_quota_us": -1, "jobs/cpu.cfs_period_us": 100000}, 32),
    ],
)
def test_a_cgroup_bounds_the_workers(host, version, files, cores):
    host(version, files)
    assert limits.core_limit() == cores


def test_slurm_bounds_both(host, monkeypatch):
    assert (limits.memory_limit_bytes(), limits.core_limit()) == (64 * GB, 32)
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "4")
    monkeypatch.setenv("SLURM_MEM_PER_CPU", "1024")
    assert (limits.memory_limit_bytes(), limits.core_limit()) == (4 * 2**30, 4)
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "2")
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "2048")
    assert (limits.memory_limit_bytes(), limits.core_limit()) == (2 * 2**30, 2)
