"""Large features stay in the raw files, and give the bundles that a copy gives."""

import os
import shutil
import zipfile

import numpy as np
import pytest

from pipeline import raw_hashes
from pipeline.sources import archives, npy
from tests.support.commands import BOTH_BUNDLES, Hopmill, bundle_digests, ran, slabs_of
from tests.support.graphs import flip_byte
from tests.support.oracle import assert_bundle_matches
from tests.support.tables import Tables
from tests.test_resume import failing_after
from tests.test_sources import zip_up

LARGE = {"store.keep_bytes": 0}
COPIED = LARGE | {"ingest.copy_features": True}


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    """They then do not divide a block."""
    monkeypatch.setattr(npy, "PIECE_VALUES", 7 * 40)


@pytest.fixture
def short_of_disk(monkeypatch):
    monkeypatch.setattr("pipeline.jobs.plan.free_bytes", lambda _: 0)


def is_in_place(hopmill, report):
    found = report["stages"]["ingest"]["in_place"]
    assert any(hopmill.store().glob("ingest/features/[0-9]*")) != found
    return found


def with_an_array(graph, folder, features):
    tables = Tables.of(graph)
    nodes = tables.nodes[["id", "label", "split"]]
    np.save(Tables(nodes, tables.edges).write(folder) / "features.npy", features)
    return folder


def written_as(layout, graph, folder):
    if layout == "synthetic":
        return "synthetic:demo,nodes=150,features=40"
    if layout == "npy":
        return with_an_array(graph, folder, graph.features.astype(">f8"))
    if layout == "long integers":
        return with_an_array(graph, folder, np.full((120, 20), 2**60 + 2**36 + 1))
    if layout == "encoded npy":
        features = graph.features.copy()
        features[:, 3:19:5] = np.exp(4 * features[:, 3:19:5])
        features[::9, 20] = np.nan
        return with_an_array(graph, folder, features)
    graph.write_binary(folder, "F" if layout == "by columns" else "C", layout.endswith("zip"))
    return zip_up(folder, folder.with_suffix(".zip")) if layout == "in a zip" else folder


@pytest.mark.parametrize(
    ("layout", "chosen"),
    [
        ("npz", {"neighbor2seq.operator": "symmetric", "neighbor2seq.dtype": "float16"}),
        ("by columns", {"inductive": True}),
        ("in a zip", {}),
        ("npy", {"ingest.encode": False}),
        ("encoded npy", {"ingest.missing_features": "mean"}),
        ("long integers", {"ingest.encode": False, "ingest.missing_features": 0}),
        ("synthetic", {}),
    ],
)
def test_the_bundles_are_those_of_a_copy(hopmill, graph, toy, short_of_disk, layout, chosen):
    dataset, copying = written_as(layout, graph, toy), Hopmill(toy.with_name("copied"))
    stages = BOTH_BUNDLES if layout in ("npz", "by columns") else ()
    options, chosen = [*stages, "--name", "toy"], chosen | {"partition.parts": 3}
    with slabs_of(2):
        assert is_in_place(hopmill, hopmill.run(dataset, *options, settings=LARGE | chosen))
    assert not is_in_place(copying, copying.run(dataset, *options, settings=chosen))
    assert bundle_digests(hopmill) == bundle_digests(copying)
    assert hopmill.problems(str(dataset), "--name", "toy") == {}


def test_compressed_features_are_inflated_once_where_there_is_room(hopmill, graph, toy):
    assert not is_in_place(hopmill, hopmill.run(graph.write_binary(toy), settings=LARGE))


def test_the_run_says_that_the_files_must_stay_until_they_are_copied(hopmill, graph, toy):
    raw = graph.write_binary(toy, compressed=False)
    reading = hopmill.run(raw, settings=LARGE)["stages"]["ingest"]["reading"]
    assert "the raw files must stay" in reading["features"]
    assert ran(report := hopmill.run(raw, settings=COPIED)) == ["ingest"]
    assert not is_in_place(hopmill, report)
    assert ran(hopmill.run(raw, settings=LARGE)) == []
    shutil.rmtree(raw)
    assert ran(hopmill.run("toy", settings=COPIED)) == []
    hopmill.run("toy", settings=LARGE | {"neighbor2seq.hops": 4})
    assert_bundle_matches(hopmill.bundle(), graph, hops=4)


def test_a_change_that_leaves_no_sign_in_the_times_is_found(hopmill, graph, toy, monkeypatch):
    raw = with_an_array(graph, toy, graph.features)
    hopmill.run(raw, "--stage", "csr", settings=LARGE)
    stamps = {file: raw_hashes._signature(file) for file in raw.iterdir()}
    monkeypatch.setattr(raw_hashes, "_signature", stamps.get)
    flip_byte(raw / "features.npy", -4)
    assert ran(hopmill.run(raw, settings=LARGE)) == ["ingest", "neighbor2seq"]
    assert np.load(hopmill.bundle() / "hop_0.npy")[-1, -1] == np.load(raw / "features.npy")[-1, -1]


@pytest.mark.parametrize(("first", "then"), [(LARGE, {}), ({}, LARGE)])
def test_an_ingest_goes_on_as_it_began(hopmill, graph, toy, monkeypatch, first, then):
    raw, replace = graph.write_binary(toy, compressed=False), os.replace

    def stopping(source, destination):
        if destination.name == "features-3.json":
            raise OSError
        replace(source, destination)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", stopping)
        hopmill.run(raw, "--workers", 1, settings=first, status=1)
    assert is_in_place(hopmill, hopmill.run(raw, settings=then)) == (first == LARGE)
    assert_bundle_matches(hopmill.bundle(), graph)


def test_a_compressed_file_is_read_in_large_pieces(tmp_path, monkeypatch):
    content = np.random.default_rng(0).integers(64, size=8_000_000, dtype=np.uint8).tobytes()
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("member", content)
    member = archives.zip_members(archives.FileBytes(tmp_path / "a.zip"))["member"]
    few = failing_after(30, archives.FileBytes.read_into, AssertionError("too many reads"))
    monkeypatch.setattr(archives.FileBytes, "read_into", few)
    assert member.read(0, len(content)) == content
