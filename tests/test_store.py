"""What is reused, replaced, freed and repaired."""

import gzip
import json
import os
import shutil
import zlib

import numpy as np
import pytest
import xarray
import zarr

from pipeline.stages.ingest import writing
from tests.support.commands import Hopmill, digests, ran, slabs_of
from tests.support.graphs import flip_byte, random_graph, set_line
from tests.support.oracle import adjacency, assert_bundle_matches

ALL = ["ingest", "csr", "neighbor2seq"]
FREE_ALL = {"store.keep_bytes": 0}
INWARDS = {"csr.direction": "in"}


def builds(hopmill):
    return sorted(path.parent.name for path in hopmill.store().glob("*/build.json"))


def test_a_second_run_does_nothing_whatever_its_budget(hopmill, raw):
    assert set(hopmill.states(raw).values()) == {"missing"}
    first = hopmill.run(raw)
    before = digests(hopmill.store())
    second = hopmill.run(raw, "--memory", "1GB", "--workers", 1)
    assert (ran(first), ran(second)) == (ALL, [])
    for name in ALL:
        assert second["stages"][name]["units_reused"] == first["stages"][name]["units_run"]
    assert digests(hopmill.store()) == before
    assert set(hopmill.states(raw).values()) == {"done"}


def test_a_stage_runs_with_what_it_needs_and_no_more(hopmill, raw):
    assert ran(hopmill.run(raw, "--stage", "csr")) == ["ingest", "csr"]
    assert hopmill.states(raw)["neighbor2seq"] == "missing"


def test_zarr_reads_the_store(hopmill, graph, raw):
    hopmill.run(raw)
    ingested, csr = (zarr.open_group(hopmill.store() / name, mode="r") for name in ALL[:2])
    np.testing.assert_array_equal(ingested["features"][:], graph.features)
    np.testing.assert_array_equal(ingested["edges"][:], graph.edges)
    np.testing.assert_array_equal(ingested["labels"][:], graph.labels[:, 0])
    np.testing.assert_array_equal(ingested["split"][:], graph.split_codes)

    named = xarray.open_zarr(hopmill.store() / "ingest", consolidated=False)
    np.testing.assert_array_equal(named.features.isel(node=7), graph.features[7])
    assert named.labels.dims == named.split.dims == ("node",)

    expected = adjacency(graph, "undirected")
    expected.sort_indices()
    record = json.loads((hopmill.store() / "csr" / "build.json").read_text())["content"]
    starts = record["outcome"]["facts"]["row_starts"]
    assert len(starts) > 3
    assert (csr["indptr"].dtype, csr["indices"].dtype) == (np.int64, np.int32)
    indptr, indices = (csr[name][:].reshape(len(starts) - 1, -1) for name in ("indptr", "indices"))
    for block in range(len(starts) - 1):
        rows = expected[starts[block] : starts[block + 1]]
        np.testing.assert_array_equal(indptr[block, : len(rows.indptr)], rows.indptr)
        np.testing.assert_array_equal(indices[block, : rows.nnz], rows.indices)


def test_a_bundle_can_be_checked_without_hopmill(hopmill, raw, tmp_path):
    hopmill.run(raw)
    text = (hopmill.bundle() / "manifest.json").read_text()
    files = json.loads(text)["files"]
    assert str(tmp_path) not in text
    assert {path.name for path in hopmill.bundle().iterdir()} == {*files, "manifest.json"}
    for name, stated in files.items():
        array = np.load(hopmill.bundle() / name, mmap_mode="r", allow_pickle=False)
        assert (list(array.shape), array.dtype) == (stated["shape"], stated["dtype"])
        assert zlib.crc32((hopmill.bundle() / name).read_bytes()) == stated["crc32"]


def test_a_changed_setting_makes_its_stage_and_later_ones_stale(hopmill, graph, raw):
    hopmill.run(raw)
    stages = hopmill.pipeline("status", raw, settings=INWARDS)["stages"]
    assert [stage["state"] for stage in stages.values()] == ["done", "stale", "stale"]
    assert stages["csr"]["reasons"] == ["csr.direction was undirected, now in"]
    assert ran(hopmill.run(raw, settings=INWARDS)) == ["csr", "neighbor2seq"]
    assert_bundle_matches(hopmill.bundle(), graph, "in")
    assert builds(hopmill) == sorted(ALL)
    assert ran(hopmill.run(raw, settings=INWARDS | {"neighbor2seq.hops": 2})) == ["neighbor2seq"]
    assert_bundle_matches(hopmill.bundle(), graph, "in", hops=2)


def test_a_change_that_keeps_size_and_modification_time_is_seen(hopmill, graph, tmp_path):
    raw = graph.write_binary(tmp_path / "toy", compressed=False)
    hopmill.run(raw)
    before = (raw / "raw/data.npz").stat()
    graph.features[graph.splits["train"][0], 0] += 1
    graph.write_binary(raw, compressed=False)
    os.utime(raw / "raw/data.npz", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert "data.npz changed" in hopmill.pipeline("status", raw)["stages"]["ingest"]["reasons"]
    assert ran(hopmill.run(raw)) == ["ingest", "neighbor2seq"]
    assert_bundle_matches(hopmill.bundle(), graph)


def test_a_file_that_changes_during_ingest_is_not_trusted(hopmill, graph, raw, monkeypatch):
    original = gzip.decompress((raw / "raw/node-label.csv.gz").read_bytes())
    (raw / "raw/node-label.csv.gz").unlink()
    (raw / "raw/node-label.csv").write_bytes(original)
    column_fitter = writing.ColumnFitter

    def meddle(*arguments):
        (raw / "raw/node-label.csv").write_bytes(b"9\n" * graph.nodes)
        return column_fitter(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(writing, "ColumnFitter", meddle)
        assert "changed while it was being read" in hopmill.run(raw, "--workers", 1, status=2)
    assert not list(hopmill.store().glob("ingest/receipts/labels*"))
    (raw / "raw/node-label.csv").write_bytes(original)
    hopmill.run(raw)
    assert_bundle_matches(hopmill.bundle(), graph)


def test_new_data_outdates_every_bundle_even_if_only_ingest_runs(hopmill, graph, raw):
    hopmill.run(raw)
    hopmill.run(raw, "--variant", "other")
    graph.labels = (graph.labels + 1) % 3
    hopmill.run(graph.write_csv(raw), "--stage", "ingest")
    assert "is out of date" in hopmill.trainer("fit", status=2)
    hopmill.run(raw)
    hopmill.trainer("fit", settings={"epochs": 1})
    assert "is out of date" in hopmill.trainer("fit", "--variant", "other", status=2)


def test_removing_only_the_large_raw_files(hopmill, graph, raw):
    hopmill.run(raw)
    (raw / "raw/node-feat.csv.gz").unlink()
    assert ran(hopmill.run(raw, settings={"neighbor2seq.hops": 2})) == ["neighbor2seq"]
    set_line(raw / "raw/node-label.csv.gz", 1, "7")
    assert "node-feat.csv.gz is missing" in hopmill.run(raw, status=2)


def test_a_dataset_is_the_same_by_its_name_and_by_its_own_raw_folder(
    hopmill, graph, tmp_path, monkeypatch
):
    hopmill.run(graph.write_csv(hopmill.root / "toy") / "raw")
    set_line(hopmill.root / "toy/raw/node-label.csv.gz", 1, "7")
    (tmp_path / "toy").mkdir()
    monkeypatch.chdir(tmp_path)
    assert ran(hopmill.run("toy")) == ["ingest", "neighbor2seq"]


def test_a_bundle_that_is_a_link_is_replaced_and_its_target_left(hopmill, graph, raw, tmp_path):
    hopmill.run(raw)
    hopmill.bundle().symlink_to(shutil.move(hopmill.bundle(), tmp_path / "disk"))
    hopmill.run(raw, settings=INWARDS)
    assert_bundle_matches(hopmill.bundle(), graph, "in")
    assert_bundle_matches(tmp_path / "disk", graph)


def test_variants_share_what_agrees_and_outlive_the_default(hopmill, graph, raw):
    mean = {"neighbor2seq.operator": "mean"}
    hopmill.run(raw)
    assert ran(hopmill.run(raw, "--variant", "mean", settings=mean)) == ["neighbor2seq"]
    hopmill.run(raw, "--variant", "same")
    assert digests(hopmill.bundle(variant="same")) == digests(hopmill.bundle())
    assert ran(hopmill.run(raw)) == []

    hopmill.run(raw, settings=INWARDS)
    assert ran(hopmill.run(raw, "--variant", "mean", settings=mean)) == []
    assert_bundle_matches(hopmill.bundle(variant="mean"), graph, operator="mean")
    assert_bundle_matches(hopmill.bundle(), graph, "in")
    assert '"csr.direction": "in"' in (hopmill.store() / "csr" / "build.json").read_text()

    chosen = ["--dataset", "toy", "--stage", "neighbor2seq", "--variant", "mean"]
    cleaned = hopmill.invoke("pipeline", "clean", *chosen)
    assert "removed neighbor2seq of the variant mean." in cleaned.stdout
    assert not hopmill.bundle(variant="mean").exists()
    assert_bundle_matches(hopmill.bundle(), graph, "in")


@pytest.mark.parametrize("move", [shutil.move, shutil.copytree])
def test_moving_or_copying_the_root_keeps_everything(hopmill, graph, tmp_path, move):
    graph.write_csv(hopmill.root / "toy" / "raw")
    hopmill.run("toy")
    move(hopmill.root, tmp_path / "elsewhere")
    assert ran(Hopmill(tmp_path / "elsewhere").run("toy")) == []


def test_a_name_in_use_takes_only_the_same_content(hopmill, graph, raw, tmp_path):
    hopmill.run(raw)
    other = random_graph(1).write_csv(tmp_path / "other" / "toy")
    assert "--name" in hopmill.run(other, status=2)
    assert_bundle_matches(hopmill.bundle(), graph)
    assert ran(hopmill.run(other, "--name", "second")) == ALL
    assert ran(hopmill.run("second")) == []
    assert ran(hopmill.run(shutil.copytree(raw, tmp_path / "copy" / "toy"))) == []


def test_finished_stages_outlive_the_raw_files(hopmill, graph, raw, tmp_path):
    hopmill.run(raw, settings=FREE_ALL)
    raw.rename(tmp_path / "away")
    assert ran(hopmill.run(raw)) == []
    assert ran(hopmill.run("toy", settings={"neighbor2seq.hops": 2})) == ["neighbor2seq"]
    assert "needs the raw files again" in hopmill.run("toy", settings=INWARDS, status=2)
    assert set(hopmill.states("toy", settings={"neighbor2seq.hops": 2}).values()) == {"done"}
    (tmp_path / "away").rename(raw)
    hopmill.run("toy", settings=INWARDS)
    assert_bundle_matches(hopmill.bundle(), graph, "in")


def test_edges_are_not_freed_when_they_are_the_only_copy(hopmill, graph, raw):
    hopmill.run(raw, "--stage", "ingest")
    shutil.rmtree(raw)
    hopmill.run("toy", settings=FREE_ALL)
    hopmill.run("toy", settings=FREE_ALL | INWARDS)
    assert_bundle_matches(hopmill.bundle(), graph, "in")


def test_scratch_is_freed_and_rebuilt_when_needed(hopmill, graph, raw):
    first = hopmill.run(raw, settings=FREE_ALL)
    holding = {path.parent.name for path in hopmill.store().glob("*/*/[0-9]*")}
    assert holding == {"features", "labels", "split", "indptr", "indices"}

    again = hopmill.run(raw, settings=FREE_ALL | INWARDS)
    assert 0 < again["stages"]["ingest"]["units_run"] < first["stages"]["ingest"]["units_run"] / 2
    assert_bundle_matches(hopmill.bundle(), graph, "in")
    shutil.rmtree(hopmill.bundle())
    assert hopmill.states(raw, settings=INWARDS)["neighbor2seq"] == "stale"
    assert ran(hopmill.run(raw, settings=FREE_ALL | INWARDS)) == ["neighbor2seq"]
    assert_bundle_matches(hopmill.bundle(), graph, "in")


@pytest.mark.parametrize(
    "damage", [os.unlink, lambda p: os.truncate(p, 3), lambda p: flip_byte(p, 2)]
)
@pytest.mark.parametrize(
    "file",
    [
        "ingest/features/1.1",
        "ingest/split/0",
        "ingest/receipts/labels-0.json",
        "ingest/build.json",
        "csr/indptr/1",
        "neighbor2seq/hop3-lane1-targets/1.0",
        "neighbor2seq/within1/0",
        "neighbor2seq/receipts/hop3-lane0-1.json",
        "variants.json",
        "dataset.json",
    ],
)
def test_damage_that_a_run_meets_is_repaired(hopmill, raw, file, damage):
    with slabs_of(2):
        hopmill.run(raw, settings=FREE_ALL if file.startswith("csr") else {})
    expected = digests(hopmill.bundle())
    shutil.rmtree(hopmill.bundle())
    damage(hopmill.store() / file)
    with slabs_of(2):
        hopmill.run(raw)
    assert digests(hopmill.bundle()) == expected


def test_a_disk_that_keeps_spoiling_a_chunk_ends_the_run(hopmill, raw, monkeypatch):
    replace = os.replace

    def spoil(source, destination):
        replace(source, destination)
        if destination.match("indices/1"):
            flip_byte(destination, 0)

    monkeypatch.setattr(os, "replace", spoil)
    assert "indices/1 is damaged again" in hopmill.run(raw, status=1)
    assert not hopmill.bundle().exists()
