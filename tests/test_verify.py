"""`verify` names what is damaged, the next `run` repairs it, and `clean` frees what is unneeded."""

import json
import os
import re
import shutil

import numpy as np
import pytest

from hopmill.bundle import Bundle, Manifest
from pipeline import raw_hashes
from pipeline.kernels import csr as csr_kernels
from pipeline.kernels import ppr as ppr_kernels
from pipeline.stages.neighbor2seq import step
from tests.support.commands import BOTH_BUNDLES, Hopmill, bundle_digests, digests, ran
from tests.support.graphs import flip_byte, random_graph, set_line
from tests.support.layouts import write_zarr
from tests.support.oracle import assert_bundle_matches
from tests.support.tables import Tables
from tests.test_resume import failing_after

FREE_ALL = {"store.keep_bytes": 0}
DAMAGE = {
    "deleted": os.unlink,
    "cut short": lambda path: os.truncate(path, path.stat().st_size - 1),
    "changed at the start": lambda path: flip_byte(path, 0),
    "changed in the middle": lambda path: flip_byte(path, path.stat().st_size // 2),
    "changed at the end": lambda path: flip_byte(path, -1),
}


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    """A finished run of all the stages, on a graph with ids."""
    folder = tmp_path_factory.mktemp("sound")
    hopmill = Hopmill(folder / "root")
    hopmill.raw = Tables.of(random_graph(0, nodes=40, edges=90, features=3)).write(folder / "toy")
    hopmill.run(hopmill.raw, *BOTH_BUNDLES, settings={"neighbor2seq.hops": 2})
    return hopmill


def one_of_each_kind(folder):
    kinds = {}
    for path in sorted(folder.glob("[sb]*/**/*")):
        name = path.relative_to(folder).as_posix()
        if path.is_file() and "/." not in name:
            kind = "receipt" if "/receipts/" in name else re.sub(r"\d+", "9", name)
            is_metadata = re.fullmatch(r"store/\w+/.+/zarr.json", name)
            kinds.setdefault("array" if is_metadata else (kind, name.split("/")[1]), name)
    return list(kinds.values())


@pytest.mark.parametrize("damage", DAMAGE)
def test_each_kind_of_file_is_checked_and_repaired(sound, hopmill, damage):
    """Each kind of damage must be found. The repair is the same for all, so they take turns."""
    names, expected = one_of_each_kind(sound.root / "toy"), bundle_digests(sound)
    assert len(names) > 50
    for turn, name in enumerate(names, [*DAMAGE].index(damage)):
        shutil.rmtree(hopmill.root, ignore_errors=True)
        shutil.copytree(sound.root, hopmill.root)
        DAMAGE[damage](hopmill.root / "toy" / name)
        options = ["--sample", 0, "--name", "toy"]
        found = hopmill.problems(sound.raw, *options)
        assert found.get(name) == ("missing" if damage == "deleted" else "damaged"), (name, found)
        if damage != "deleted" and turn % (len(DAMAGE) - 1):
            continue
        hopmill.run(sound.raw, *BOTH_BUNDLES, settings={"neighbor2seq.hops": 2})
        assert bundle_digests(hopmill) == expected, name
        assert hopmill.problems(sound.raw, *options) == {}, name


def test_two_chunks_are_named_and_only_they_are_computed_again(hopmill, graph, toy):
    graph.features[:, 16:32] = 0  # So that some chunks are truly all zeros.
    hopmill.run(raw := graph.write_csv(toy))
    assert hopmill.problems() == {}
    store = hopmill.store() / "ingest"
    before = digests(store)
    (store / "features/1.1").unlink()
    flip_byte(store / "features/0.2", 5)
    assert hopmill.problems() == {
        "store/ingest/features/1.1": "missing",
        "store/ingest/features/0.2": "damaged",
    }
    assert hopmill.problems() == {"store/ingest": "stale"}
    report = hopmill.run(raw)
    assert (ran(report), report["stages"]["ingest"]["units_run"]) == (["ingest"], 2)
    assert digests(store) == before


@pytest.mark.parametrize(("name", "hops_computed"), [("labels.npy", False), ("hop_1.npy", True)])
def test_a_run_repairs_a_bundle_that_was_written_to(hopmill, graph, raw, name, hops_computed):
    first = hopmill.run(raw, settings=FREE_ALL)["stages"]["neighbor2seq"]["units_run"]
    flip_byte(hopmill.bundle() / name, -1)
    assert name in hopmill.trainer("fit", status=2)
    units = hopmill.run(raw, settings=FREE_ALL)["stages"]["neighbor2seq"]["units_run"]
    assert (3 if hops_computed else 0) < units < (first / 2 if hops_computed else 4)
    assert_bundle_matches(hopmill.bundle(), graph)


def test_raw_files_that_have_changed(hopmill, raw, monkeypatch):
    hopmill.run(raw)
    # As a failing disk would: with no sign in the file's times.
    stamps = {file: raw_hashes._signature(file) for file in raw.rglob("*.gz")}
    monkeypatch.setattr(raw_hashes, "_signature", stamps.get)
    set_line(raw / "raw/node-label.csv.gz", 1, "7")
    assert ran(hopmill.run(raw)) == []
    assert hopmill.problems() == {
        "../../toy/raw/node-label.csv.gz": "damaged",
        "store/ingest": "stale",
    }
    assert "ingest" in ran(hopmill.run(raw))
    assert hopmill.problems() == {}


@pytest.mark.parametrize(
    "chosen",
    [
        {"neighbor2seq.operator": "symmetric", "csr.direction": "in", "inductive": True},
        {"neighbor2seq.operator": "mean", "neighbor2seq.self_loops": False, "csr.direction": "out"},
        {"neighbor2seq.hops": 0, "coarsen.enabled": False},
    ],
)
def test_sound_rows_pass(hopmill, graph, toy, chosen):
    hopmill.run(write_zarr(graph, toy, chunks=(16, 8)), *BOTH_BUNDLES, settings=chosen | FREE_ALL)
    result = hopmill.invoke("pipeline", "verify", "--dataset", toy, "--sample", 120)
    assert "recomputed 2" in result.stdout
    assert "not recomputed" not in result.stderr


def after(function, change):
    def faulty(*arguments):
        result = function(*arguments)
        change(*arguments)
        return result

    return faulty


def test_a_fault_in_a_kernel_is_found_by_another_method(hopmill, raw, monkeypatch):
    def spoil_a_column(*arguments):
        if (out := arguments[-3]).lane_columns > 1:
            out.values[arguments[-2] * out.row_step + 3] *= 1.01

    def spoil_the_scores(*arguments):
        arguments[-1][:, 1] *= 1.2

    monkeypatch.setattr(step, "propagate", after(step.propagate, spoil_a_column))
    monkeypatch.setattr(ppr_kernels, "top_scores", after(ppr_kernels.top_scores, spoil_the_scores))
    hopmill.run(raw, *BOTH_BUNDLES)
    files = ("hops/hop_1", "hops/hop_2", "hops/hop_3", "subgraphs/ppr_scores")
    assert hopmill.problems() == {f"bundles/{file}.npy": "wrong" for file in files}


@pytest.mark.parametrize("error", [KeyError("hop_1"), IndexError()])
def test_a_recomputation_that_fails_is_a_finding(hopmill, small_graph, toy, monkeypatch, error):
    hopmill.run(small_graph.write_csv(toy))
    monkeypatch.setattr("pipeline.verify.hops.Sample.wrong_hops", failing_after(0, None, error))
    assert hopmill.problems() == {"bundles/hops": "wrong"}


def test_a_csr_that_lacks_edges_is_found(hopmill, raw, monkeypatch):
    def lose_a_neighbour(_entries, _indptr, indices):
        indices[:40] = 0

    monkeypatch.setattr(
        csr_kernels, "compress_entries", after(csr_kernels.compress_entries, lose_a_neighbour)
    )
    hopmill.run(raw)
    assert hopmill.problems() == {"store/csr": "wrong"}


def test_damage_that_cannot_be_repaired_leaves_the_rest_usable(hopmill, raw):
    hopmill.run(raw)
    shutil.rmtree(raw)
    flip_byte(hopmill.store() / "ingest/edges/0.0", 0)
    assert hopmill.problems() == {"store/ingest/edges/0.0": "damaged"}
    assert ran(hopmill.run("toy", settings={"neighbor2seq.hops": 4})) == ["neighbor2seq"]


def test_an_open_bundle_stays_the_one_that_was_checked(hopmill, raw):
    hopmill.run(raw)
    bundle, expected = Bundle(hopmill.bundle()), np.load(hopmill.bundle() / "hop_1.npy")
    hopmill.run(raw, settings={"neighbor2seq.operator": "mean"})
    bundle.verify()
    np.testing.assert_array_equal(bundle.array("hop_1"), expected)


def test_a_newer_bundle_is_refused_and_never_replaced(hopmill, raw):
    hopmill.run(raw)
    newer = Manifest(**vars(Bundle(hopmill.bundle()).manifest) | {"format_version": 2})
    (hopmill.bundle() / "manifest.json").write_text(newer.sealed())
    for message in (hopmill.trainer("fit", status=2), hopmill.run(raw, status=2)):
        assert "manifest.json has format version 2" in message


def test_a_manifest_with_one_class_renamed_is_refused(hopmill, tables, toy):
    hopmill.run(tables.write(toy))
    path = hopmill.bundle() / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text())))
    Bundle(hopmill.bundle())
    path.write_text(path.read_text().replace("cat", "bat"))
    assert "manifest.json is damaged" in hopmill.trainer("fit", status=2)


def chunks_in(hopmill):
    return {path.parent.name for path in hopmill.store().glob("*/*/[0-9]*")}


def test_clean_frees_scratch_and_keeps_results(hopmill, raw):
    hopmill.run(raw, *BOTH_BUNDLES)
    before = bundle_digests(hopmill)
    assert hopmill.clean()["freed_bytes"] > 0
    assert chunks_in(hopmill) == {
        "features",
        "labels",
        "split",
        "indptr",
        "indices",
        "part",
        "edges",
    }
    assert not any(hopmill.store().glob("ingest/edges/[0-9]*"))
    assert (ran(hopmill.run(raw, *BOTH_BUNDLES)), hopmill.problems()) == ([], {})
    assert bundle_digests(hopmill) == before


def test_clean_keeps_what_could_not_be_rebuilt(hopmill, graph, raw):
    hopmill.run(raw)
    shutil.rmtree(raw)
    hopmill.clean()
    arguments = ["clean", "--dataset", "toy", "--stage", "ingest"]
    assert "the only copy" in hopmill.invoke("pipeline", *arguments, status=2).stderr
    hopmill.run("toy", settings={"csr.direction": "in"})
    assert_bundle_matches(hopmill.bundle(), graph, "in")


def test_clean_keeps_work_that_can_be_resumed_until_it_is_abandoned(hopmill, raw, monkeypatch):
    hopmill.run(raw)
    with monkeypatch.context() as patch:
        patch.setattr(step, "propagate", failing_after(9, step.propagate, OSError()))
        hopmill.run(raw, settings={"csr.direction": "in"}, status=1)
    assert len(hopmill.clean()["unfinished"]) == 1
    assert hopmill.states(raw, settings={"csr.direction": "in"})["neighbor2seq"] == "partial"
    assert ran(hopmill.run(raw)) == []
    assert hopmill.clean()["unfinished"] == {}
    assert sorted(path.name for path in hopmill.store().glob("*/")) == [
        "csr",
        "ingest",
        "neighbor2seq",
    ]


def test_clean_can_remove_unfinished_work_alone(hopmill, raw, monkeypatch):
    hopmill.run(raw)
    with monkeypatch.context() as patch:
        patch.setattr(step, "propagate", failing_after(9, step.propagate, OSError()))
        hopmill.run(raw, "--variant", "mean", settings={"neighbor2seq.operator": "mean"}, status=1)
    assert hopmill.clean("--unfinished")["unfinished"] == {}
    assert ran(hopmill.run(raw)) == []


def test_clean_removes_a_named_stage_of_one_variant(hopmill, graph, raw):
    mean = {"neighbor2seq.operator": "mean"}
    hopmill.run(raw)
    hopmill.run(raw, "--variant", "mean", settings=mean)
    hopmill.clean("--stage", "neighbor2seq", "--stage", "csr", "--variant", "mean")
    assert [path.name for path in hopmill.bundle().parent.glob("[!.]*")] == ["hops"]
    assert (ran(hopmill.run(raw)), hopmill.problems()) == ([], {})
    assert ran(hopmill.run(raw, "--variant", "mean", settings=mean)) == ["neighbor2seq"]
    assert np.load(hopmill.bundle(variant="mean") / "hop_mass.npy") == pytest.approx(1)


def test_rows_are_recomputed_on_their_own_training_graph(hopmill, graph, raw):
    inductive = {"inductive": True, "neighbor2seq.hops": 1}
    hopmill.run(raw, settings=inductive)
    for variant in "ab":  # Only the edges tell these ingests apart.
        graph.edges = graph.edges[:-150]
        hopmill.run(graph.write_csv(raw), "--variant", variant, settings=inductive)
    assert "wrong" not in hopmill.problems().values()
