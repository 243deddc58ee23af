"""What `plan` promises, and what `run` refuses at once."""

import os
import re

import pytest
from pydantic import ByteSize, TypeAdapter

from hopmill import files
from pipeline import raw_hashes
from pipeline.jobs import plan
from pipeline.sources import archives, base
from tests.support.graphs import set_line
from tests.test_resume import failing_after
from tests.test_sources import zip_up

PAPERS = "ogbn-papers100M"
WHOLE_CHUNKS = {"store.chunk_bytes": "16MiB"}


def test_papers100m_is_sized_before_it_is_downloaded(hopmill):
    planned = hopmill.pipeline("plan", PAPERS, "--memory", "16GB", "--workers", 2)
    nodes, edges = 111_059_956, 1_615_685_872
    assert nodes * 16 * 4 < planned["peak_memory_bytes"] <= 16 * 10**9
    assert planned["peak_disk_bytes"] > nodes * 128 * 4 + 2 * edges * 4
    assert not hopmill.root.exists()


def test_all_stages_of_papers100m_take_under_20000_files(hopmill):
    both = ("--stage", "neighbor2seq", "--stage", "ppr", "--memory", "16GB")
    assert 5_000 < hopmill.pipeline("plan", PAPERS, *both)["files"] < 20_000


def test_a_large_machine_is_used(hopmill):
    stages = hopmill.pipeline("plan", PAPERS, "--memory", "256GB", "--workers", 64)["stages"]
    assert stages["neighbor2seq"]["slab_columns"] == 128
    assert [stage["workers"] for stage in stages.values()] == [64, 64, 64]


def test_a_plan_reads_no_large_file(hopmill, graph, raw, tmp_path, monkeypatch):
    hopmill.run(raw)
    set_line(raw / "raw/node-label.csv.gz", 1, "2")
    zip_up(graph.write_binary(tmp_path / "top"), hopmill.root / PAPERS / "raw" / "all.zip")
    monkeypatch.setattr(plan, "PLAN_HASHES_MEGABYTES", 0)
    monkeypatch.setattr(raw_hashes, "_hash", None)
    assert hopmill.pipeline("plan", raw)["stages"]["ingest"]["state"] == "stale"
    monkeypatch.setattr(base, "SLOW_BYTES", 0)
    monkeypatch.setattr(archives._Deflated, "_inflate", None)
    assert hopmill.pipeline("plan", PAPERS)["graph"]["nodes"] == 111_059_956


def test_the_plan_counts_the_units_that_run(hopmill, raw):
    planned, report = hopmill.pipeline("plan", raw), hopmill.run(raw)
    assert planned["stages"]["ingest"]["units_total"] == report["stages"]["ingest"]["units_run"]
    assert hopmill.pipeline("plan", raw)["peak_disk_bytes"] == 0
    text = hopmill.invoke("pipeline", "plan", "--dataset", raw).stdout
    assert "stale: store.chunk_bytes was 2048, now 16777216" in text


@pytest.mark.parametrize(
    ("keys", "chosen"),
    [
        ("features=16,targets=3000", {}),
        ("features=128,targets=20000", {}),
        ("features=64", {"neighbor2seq.hops": 5, "neighbor2seq.dtype": "float16"}),
    ],
)
def test_the_disk_and_the_files_are_as_planned(hopmill, monkeypatch, keys, chosen):
    dataset = f"synthetic:papers100M,nodes=200000,{keys}" + ",targets=200000" * bool(chosen)
    chosen = chosen | {"store.chunk_bytes": "8MiB", "store.keep_bytes": 0}
    planned, seen, unlink = hopmill.pipeline("plan", dataset, settings=chosen), [], os.unlink

    def measure_first(path, **keywords):
        if not str(path).endswith(".tmp"):
            count = sum(len(names) for _, _, names in os.walk(hopmill.root))
            seen.append((files.allocated_bytes(hopmill.root), count))
        unlink(path, **keywords)

    monkeypatch.setattr(os, "unlink", measure_first)
    hopmill.run(dataset, settings=chosen)
    peak_bytes, peak_files = map(max, zip(*seen, strict=True))
    assert planned["peak_disk_bytes"] == pytest.approx(peak_bytes, rel=0.2)
    assert planned["files"] == pytest.approx(peak_files, rel=0.3)


def test_a_disk_too_small_is_refused_and_what_is_written_counts(hopmill, raw, monkeypatch):
    monkeypatch.setattr(files, "free_bytes", lambda _: 1000)
    message = hopmill.run(raw, status=2)
    assert set(hopmill.states(raw).values()) == {"missing"}
    needed_bytes = TypeAdapter(ByteSize).validate_python(re.search(r"needs (\S+) of", message)[1])
    monkeypatch.setattr(files, "free_bytes", lambda _: needed_bytes)
    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", failing_after(130, os.replace, OSError()))
        hopmill.run(raw, status=1)
    assert hopmill.pipeline("plan", raw)["peak_disk_bytes"] < 0.8 * needed_bytes
    monkeypatch.setattr(files, "free_bytes", lambda _: 0)
    hopmill.run(raw, settings={"store.check_disk": False})


def test_a_guess_is_no_ground_for_a_refusal(hopmill, tables, toy):
    tables.nodes["split"] = ["train"] * 39 + ["valid"]
    chosen = {"inductive": True, "partition.parts": 39}
    assert hopmill.run(tables.write(toy), "--stage", "partition", settings=chosen)
