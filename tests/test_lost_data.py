"""Nothing is deleted or replaced that could not be rebuilt, unless that was asked for."""

import gzip
import json
import shutil

import numpy as np
import pytest
import zarr

from hopmill import files
from pipeline.engine.records import fingerprint
from pipeline.stages import csr
from tests.support.commands import bundle_digests, digests, ran
from tests.support.graphs import flip_byte, set_line
from tests.support.layouts import write_zarr
from tests.support.oracle import assert_bundle_matches
from tests.support.servers import serving
from tests.support.tables import write_files
from tests.test_resume import failing_after

ONE_HOP = {"neighbor2seq.hops": 1}
TWO_HOPS = {"neighbor2seq.hops": 2}
FREE_ALL = ONE_HOP | {"store.keep_bytes": 0}
INWARDS = {"csr.direction": "in"}
INGEST = ("--stage", "ingest")


@pytest.fixture
def graph(small_graph):
    return small_graph


@pytest.fixture
def export(graph, toy):
    """Each table apart, by its conventional name, and the edges in three parts."""
    nodes = range(graph.nodes)
    write_files(
        toy,
        nodes_csv="id\n" + "".join(f"{node}\n" for node in nodes),
        labels_csv="id,label\n" + "".join(f"{node},{'ab'[node % 2]}\n" for node in nodes),
        split_csv="id,split\n" + "".join(f"{n},{['train', 'valid'][n % 3 == 0]}\n" for n in nodes),
    )
    np.save(toy / "features.npy", graph.features)
    write_edges(graph.edges, toy, ["part-0.csv", "part-1.csv", "part-2.csv"])
    return toy


def write_edges(edges, folder, names):
    shutil.rmtree(folder / "edges", ignore_errors=True)
    for name, part in zip(names, np.array_split(edges, len(names)), strict=True):
        (path := folder / "edges" / name).parent.mkdir(parents=True, exist_ok=True)
        np.savetxt(path, part, "%d", ",", header="source,target", comments="")


def add_line(path, line):
    path.write_text(f"{path.read_text()}{line}\n")


def as_released(hopmill):
    """Leaves in dataset.json only what version 0.1 wrote there."""
    content = json.loads((path := hopmill.store() / "dataset.json").read_text())["content"]
    for key in ("files", "has_description", "earlier"):
        del content[key]
    path.write_text(json.dumps({"checksum": fingerprint(content), "content": content}))


def stored(hopmill):
    every = digests(hopmill.root / "toy")
    return {name: digest for name, digest in every.items() if not name.endswith((".lock", ".log"))}


def assert_refused_for(hopmill, dataset, name):
    before = stored(hopmill)
    message = hopmill.run(dataset, settings=TWO_HOPS, status=2)
    assert f"{name} is missing" in message
    assert stored(hopmill) == before
    return message


@pytest.mark.parametrize("is_released", [False, True])
def test_a_vanished_file_is_named_and_nothing_is_replaced(hopmill, export, tmp_path, is_released):
    hopmill.run(export, settings=ONE_HOP)
    if is_released:
        as_released(hopmill)
    for name in ("features.npy", "labels.csv", "split.csv", "nodes.csv", "edges/part-1.csv"):
        (export / name).rename(tmp_path / "away")
        assert_refused_for(hopmill, export, name.removeprefix("edges/"))
        (tmp_path / "away").rename(export / name)
    add_line(export / "edges/part-0.csv", "1,2")
    (export / "edges/part-2.csv").unlink()
    assert "missing" in hopmill.problems("toy", "--sample", 0).values()
    assert_refused_for(hopmill, "toy", "part-2.csv")
    assert "part-2.csv is missing" in hopmill.pipeline("plan", export, status=2)
    reasons = hopmill.pipeline("status", export)["stages"]["ingest"]["reasons"]
    assert reasons[-1].endswith("part-2.csv is missing")


@pytest.mark.parametrize("is_released", [False, True])
@pytest.mark.parametrize("text", ["positive: a", "settings: {csr: {direction: in}}"])
def test_a_vanished_description(hopmill, export, text, is_released):
    hopmill.run(write_files(export, dataset_yaml=text), *INGEST)
    if is_released:
        as_released(hopmill)
    (export / "dataset.yaml").unlink()
    assert "an empty dataset.yaml" in assert_refused_for(hopmill, export, "dataset.yaml")
    hopmill.run(write_files(export, dataset_yaml=""), *INGEST)


def test_each_way_out_that_the_refusal_names_works(hopmill, export):
    hopmill.run(write_files(export, dataset_yaml="edges: edges/part-*.csv"), *INGEST)
    (export / "features.npy").unlink()
    assert "`features: none`" in assert_refused_for(hopmill, export, "features.npy")
    hopmill.run(export, "--name", "other", *INGEST)
    hopmill.run(write_files(export, dataset_yaml="features: none\nedges: edges/*.csv"), *INGEST)
    (export / "edges/part-2.csv").unlink()
    assert "under `edges`" in assert_refused_for(hopmill, export, "edges/part-2.csv")
    left = "features: none\nedges: [edges/part-0.csv, edges/part-1.csv]"
    hopmill.run(write_files(export, dataset_yaml=left), *INGEST)
    (export / "split.csv").unlink()
    assert ran(hopmill.run(export, *INGEST, settings={"store.check_files": False})) == ["ingest"]
    assert ran(hopmill.run(export, *INGEST)) == []


@pytest.mark.parametrize("is_released", [False, True])
def test_a_next_export_with_new_names_is_a_change(hopmill, graph, export, is_released):
    hopmill.run(export, *INGEST)
    if is_released:
        as_released(hopmill)
    write_edges(graph.edges[:99], export, ["part-0-9f2c.csv", "part-1-9f2c.csv"])
    assert hopmill.run(export, *INGEST)["stages"]["ingest"]["shape"]["edges"] == 99


def test_a_file_that_is_renamed_converted_or_rewritten_has_not_vanished(hopmill, graph, export):
    write_edges(graph.edges, export, ["mon/a.csv", "mon/b.csv", "mon/c.csv", "tue/d.csv"])
    hopmill.run(export, *INGEST)
    (export / "edges/mon/a.csv").rename(export / "edges/mon/first.csv")
    for path in (export / "edges/mon/b.csv", export / "labels.csv"):
        path.with_suffix(".csv.gz").write_bytes(gzip.compress(path.read_bytes()))
        path.unlink()
    add_line((export / "edges/tue/d.csv").rename(export / "edges/tue/e.csv"), "1,2")
    assert ran(hopmill.run(export, *INGEST)) == ["ingest"]
    shutil.rmtree(export / "edges/tue")
    assert_refused_for(hopmill, export, "edges/tue/e.csv")


def test_a_file_that_vanishes_from_a_url(hopmill, export):
    with serving(export.parent) as server:
        hopmill.run(url := f"{server.url}/toy", *INGEST)
        (export / "edges/part-0.csv").unlink()
        assert_refused_for(hopmill, url, "edges/part-0.csv")


@pytest.mark.parametrize("is_released", [False, True])
@pytest.mark.parametrize("name", ["node_feat", "node_feat/c/1/0", "edge_index/c/0/2"])
def test_a_vanished_zarr_array_or_chunk(hopmill, graph, toy, name, is_released):
    hopmill.run(write_zarr(graph, toy), *INGEST)
    if is_released:
        as_released(hopmill)
    (toy / name).unlink() if "/" in name else shutil.rmtree(toy / name)
    message = hopmill.run(toy, status=2)
    assert (name.rpartition("/")[2] if is_released else name) in message
    assert "missing" in message


def test_a_zarr_array_with_larger_chunks_is_a_change(hopmill, graph, toy):
    hopmill.run(write_zarr(graph, toy), *INGEST)
    zarr.create_array(toy / "node_feat", data=graph.features, chunks=(64, 3), overwrite=True)
    assert ran(hopmill.run(toy, *INGEST)) == ["ingest"]


def refuse_clean(hopmill, *options):
    before = stored(hopmill)
    result = hopmill.invoke("pipeline", "clean", "--dataset", "toy", *options, status=2)
    assert "the only copy" in result.stderr
    assert stored(hopmill) == before


RAW_FATES = {
    "gone": shutil.rmtree,
    "partly gone": lambda raw: (raw / "raw/edge.csv.gz").unlink(),
    "changed": lambda raw: set_line(raw / "raw/edge.csv.gz", 1, "1,2"),
}


@pytest.mark.parametrize("fate", RAW_FATES)
def test_clean_keeps_a_csr_whose_edges_were_freed(hopmill, raw, fate):
    hopmill.run(raw, settings=FREE_ALL)
    RAW_FATES[fate](raw)
    refuse_clean(hopmill, "--stage", "csr")
    refuse_clean(hopmill, "--stage", "ingest")
    report = hopmill.clean("--stage", "neighbor2seq", "--unfinished")
    assert (report["removed"], report["only_copies"]) == (["neighbor2seq"], ["csr", "ingest"])


@pytest.mark.parametrize("fate", ["partly gone", "changed"])
def test_clean_keeps_edges_that_the_raw_files_no_longer_have(hopmill, graph, raw, fate):
    hopmill.run(raw, "--stage", "csr")
    RAW_FATES[fate](raw)
    assert hopmill.clean("--stage", "csr")["removed"] == ["csr"]
    shutil.rmtree(raw, ignore_errors=True)
    hopmill.run("toy", settings=ONE_HOP | INWARDS)
    assert_bundle_matches(hopmill.bundle(), graph, "in", hops=1)


def test_only_the_last_variant_to_hold_an_only_copy_must_keep_it(hopmill, raw):
    inductive = FREE_ALL | {"inductive": True}
    hopmill.run(raw, "--variant", "v", settings=inductive)
    hopmill.run(raw, "--stage", "csr", settings=FREE_ALL)
    shutil.rmtree(raw)
    assert hopmill.clean("--stage", "csr")["only_copies"] == [
        "csr",
        "csr_train",
        "ingest",
        "ingest_train",
    ]
    refuse_clean(hopmill, "--stage", "csr", "--variant", "v")


def test_an_unfinished_csr_may_hold_the_only_copy(hopmill, graph, raw, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(csr.SortedBlocks, "sort", failing_after(0, None, OSError()))
        hopmill.run(raw, settings=FREE_ALL, status=1)
    shutil.rmtree(raw)
    hopmill.clean("--unfinished")
    hopmill.run("toy", settings=FREE_ALL)
    assert_bundle_matches(hopmill.bundle(), graph, hops=1)


def test_edges_on_the_scratch_disk_may_be_the_only_copy(hopmill, graph, raw, tmp_path, monkeypatch):
    scratch = ("--scratch", tmp_path / "node")
    with monkeypatch.context() as patch:
        patch.setattr(csr, "_count", failing_after(0, csr._count, OSError()))
        hopmill.run(raw, *scratch, status=1)
    shutil.rmtree(raw)
    hopmill.clean(*scratch)
    hopmill.run("toy", *INGEST, *scratch)
    hopmill.run("toy", *scratch, settings=ONE_HOP)
    assert_bundle_matches(hopmill.bundle(), graph, hops=1)


def test_a_run_with_other_settings_keeps_the_only_csr(hopmill, graph, raw):
    hopmill.run(raw, "--stage", "csr", "--variant", "in", settings=FREE_ALL | INWARDS)
    hopmill.run(raw, "--stage", "csr", settings=FREE_ALL)
    shutil.rmtree(raw)
    hopmill.run("toy", "--stage", "csr", settings=INWARDS)
    hopmill.clean()
    assert ran(hopmill.run("toy", settings=ONE_HOP)) == ["neighbor2seq"]
    assert_bundle_matches(hopmill.bundle(), graph, hops=1)


def test_bundles_are_the_only_copy_of_features_read_in_place(hopmill, graph, toy):
    both = ("--stage", "neighbor2seq", "--stage", "ppr")
    write_zarr(graph, toy, chunks=(16, 3))
    report = hopmill.run(toy, *both, settings=FREE_ALL | TWO_HOPS | {"partition.parts": 40})
    assert report["stages"]["ingest"]["in_place"]
    shutil.rmtree(toy)
    for stage in ("neighbor2seq", "coarsen", "ppr"):
        refuse_clean(hopmill, "--stage", stage)
    before = stored(hopmill)
    assert "--variant" in hopmill.run("toy", settings=ONE_HOP, status=2)
    for options in (["--variant", "more"], []):
        said = hopmill.run("toy", *options, settings={"neighbor2seq.hops": 5}, status=2)
        assert ("raw files again" in said, "--variant" in said) == (True, False)
    assert stored(hopmill) == before
    hopmill.run("toy", "--variant", "one", settings=ONE_HOP)
    said = hopmill.invoke("pipeline", "verify", "--dataset", "toy").stdout
    assert "no row of" in said
    assert "all is intact" not in said


def test_verify_leaves_what_remains_of_an_only_copy(hopmill, raw):
    hopmill.run(raw, "--stage", "csr")
    shutil.rmtree(raw)
    flip_byte(hopmill.store() / "ingest/edges/0.0", 0)
    before = digests(hopmill.store() / "ingest")
    assert hopmill.problems() == {"store/ingest/edges/0.0": "damaged"}
    assert digests(hopmill.store() / "ingest") == before


@pytest.mark.parametrize("cause", ["bad input", "freed edges", "a later stage", "the disk"])
def test_a_refused_rebuild_leaves_the_bundles_usable(hopmill, export, cause, monkeypatch):
    hopmill.run(export, settings=FREE_ALL)
    hopmill.run(export, "--variant", "v", settings=FREE_ALL)
    before, chosen = digests(hopmill.bundle().parent), ONE_HOP | {"neighbor2seq.label_hops": 1}
    if cause == "bad input":
        add_line(export / "edges/part-1.csv", "1,nobody")
    elif cause == "freed edges":
        shutil.rmtree(export)
        chosen = INWARDS
    elif cause == "a later stage":  # Label hops need training nodes.
        (export / "split.csv").write_text(
            (export / "split.csv").read_text().replace("train", "test")
        )
    else:  # It fills up while ingest runs.
        add_line(export / "edges/part-1.csv", "1,2")
        free_bytes = iter([10**12, 0])
        monkeypatch.setattr(files, "free_bytes", lambda _: next(free_bytes))
    hopmill.run("toy", settings=chosen, status=2)
    assert digests(hopmill.bundle().parent) == before


def test_new_data_outdates_other_bundles_once_a_run_succeeds(hopmill, export, monkeypatch):
    hopmill.run(export, "--variant", "v", settings=ONE_HOP)
    add_line(export / "edges/part-1.csv", "1,2")
    with monkeypatch.context() as patch:
        patch.setattr(csr.SortedBlocks, "sort", failing_after(0, None, OSError()))
        hopmill.run(export, settings=ONE_HOP, status=1)
    assert "bundles/hops-v" not in hopmill.problems()
    before = bundle_digests(hopmill)
    hopmill.run(export, *INGEST)
    assert hopmill.problems()["bundles/hops-v"] == "stale"
    assert bundle_digests(hopmill) == before
