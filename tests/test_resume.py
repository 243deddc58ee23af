"""However a run ends, the same command finishes it, keeps its units and gives the same bundle."""

import errno
import itertools
import os
import shutil
import signal
import time

import pytest

from pipeline.stages.neighbor2seq import reach, step
from tests.support.commands import Hopmill, assignments, digests, lasting_files, ran, slabs_of
from tests.support.graphs import random_graph
from tests.support.oracle import assert_bundle_matches

LARGER = {"store.chunk_bytes": "64KiB", "store.keep_bytes": 0}


@pytest.fixture(scope="module")
def larger(tmp_path_factory):
    """Compressed raw files of a few hundred units, and the bundle of an undisturbed run."""
    folder = tmp_path_factory.mktemp("larger")
    graph = random_graph(0, nodes=30_000, edges=500_000, targets=3000)
    hopmill = Hopmill(folder / "root")
    hopmill.run(graph.write_binary(folder / "toy"), settings=LARGER)
    assert_bundle_matches(hopmill.bundle(), graph)
    return folder / "toy", digests(hopmill.bundle())


def receipts(hopmill, stage):
    paths = (hopmill.store() / stage / "receipts").glob("[!.]*")
    return {path.name: path.stat().st_mtime_ns for path in paths}


def stop_in(hopmill, raw, stage, signal_number, *options):
    process = hopmill.start(
        "pipeline",
        "run",
        "--dataset",
        raw,
        "--stage",
        hopmill.stage,
        *assignments(LARGER),
        *options,
    )
    while len(receipts(hopmill, stage)) < 20:
        assert process.poll() is None, process.communicate()
        time.sleep(0.001)
    process.send_signal(signal_number)
    return process.communicate(timeout=60)[1], process.returncode


def test_sigkill_in_the_middle_of_each_stage(hopmill, larger):
    raw, expected = larger
    kept = {}
    for workers, stage in enumerate(["ingest", "csr", "neighbor2seq"], start=1):
        assert stop_in(hopmill, raw, stage, signal.SIGKILL, "--workers", workers)[1] == -9
        status = hopmill.pipeline("status", raw, settings=LARGER)["stages"][stage]
        assert status["state"] == "partial"
        assert 20 <= status["units_done"] < status["units_total"]
        assert not hopmill.bundle().exists()
        kept[stage] = receipts(hopmill, stage)

    report = hopmill.run(raw, settings=LARGER)["stages"]["neighbor2seq"]
    assert report["units_reused"] == status["units_done"]
    assert report["units_run"] + report["units_reused"] == status["units_total"]
    for stage, before in kept.items():
        assert before.items() <= receipts(hopmill, stage).items()
    assert digests(hopmill.bundle()) == expected
    assert not list(hopmill.root.rglob("*.tmp"))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_it_without_a_traceback(hopmill, larger, number):
    message, status = stop_in(hopmill, larger[0], "csr", number)
    assert status == 1
    assert "Finished work is kept" in message
    assert "Traceback" not in message
    assert '"event": "stopped"' in (hopmill.root / "toy" / "pipeline.log").read_text()
    assert hopmill.run(larger[0], settings=LARGER)["stages"]["csr"]["units_reused"] >= 20
    assert digests(hopmill.bundle()) == larger[1]


def failing_after(calls, function, error):
    counter = itertools.count()

    def wrapper(*arguments, **keywords):
        if next(counter) >= calls:
            raise error
        return function(*arguments, **keywords)

    return wrapper


def test_a_failure_at_the_renames_of_a_rebuild(tmp_path, monkeypatch):
    """Every write ends in a rename, so this stops the run before every third of its writes."""
    old, new = (random_graph(seed, nodes=24, edges=70, features=20, targets=6) for seed in (0, 1))
    chosen = {"store.chunk_bytes": 1024, "store.keep_bytes": 0, "neighbor2seq.hops": 2}
    start, undisturbed, hopmill = (Hopmill(tmp_path / name) for name in "abc")
    start.run(old.write_binary(tmp_path / "toy"), settings=chosen)
    undisturbed.run(raw := new.write_binary(tmp_path / "toy"), settings=chosen)
    whole = [digests(start.bundle()), digests(undisturbed.bundle())]
    full = OSError(errno.ENOSPC, "No space left on device")

    for calls in itertools.count(step=1 if os.environ.get("HOPMILL_EVERY_CRASH") else 3):
        shutil.rmtree(hopmill.root, ignore_errors=True)
        shutil.copytree(start.root, hopmill.root)
        with monkeypatch.context() as patch:
            patch.setattr(os, "replace", failing_after(calls, os.replace, full))
            arguments = ["run", "--dataset", raw, "--stage", hopmill.stage, *assignments(chosen)]
            result = hopmill.invoke("pipeline", *arguments, status=None)
        if result.exit_code == 0:
            break
        assert "No space left" in result.stderr
        assert digests(hopmill.bundle()) in [*whole, {}]
        with slabs_of(1):
            hopmill.run(raw, settings=chosen)
        assert digests(hopmill.bundle()) == whole[1], f"after {calls} renames"
        assert lasting_files(hopmill.root) == lasting_files(undisturbed.root)
    assert calls > 60


@pytest.mark.parametrize(("before", "after"), [(1, 3), (3, 1), (2, 3)])
def test_another_slab_width_keeps_the_finished_units(
    hopmill, graph, raw, monkeypatch, before, after
):
    with slabs_of(before), monkeypatch.context() as patch:
        patch.setattr(step, "propagate", failing_after(12, step.propagate, OSError()))
        hopmill.run(raw, status=1)
    done = hopmill.pipeline("status", raw)["stages"]["neighbor2seq"]["units_done"]
    with slabs_of(after):
        assert hopmill.run(raw)["stages"]["neighbor2seq"]["units_reused"] == done
    assert_bundle_matches(hopmill.bundle(), graph)


def test_a_forgotten_setting_and_ctrl_c_cost_nothing(hopmill, graph, raw, monkeypatch):
    meant = {"csr.direction": "in"}
    hopmill.run(raw, settings=meant)
    with monkeypatch.context() as patch:
        patch.setattr(step, "propagate", failing_after(9, step.propagate, OSError()))
        assert "csr: to be replaced, as csr.direction was in, now" in hopmill.run(raw, status=1)

    assert_bundle_matches(hopmill.bundle(), graph, "in")
    assert "was started and not finished" in hopmill.trainer("fit", status=2)
    hopmill.trainer("fit", "--bundle", hopmill.bundle(), settings={"epochs": 1})
    assert ran(hopmill.run(raw, settings=meant)) == []
    hopmill.trainer("fit", settings={"epochs": 1})
    assert hopmill.states(raw)["neighbor2seq"] == "partial"


@pytest.mark.parametrize("began_searching", [True, False])
def test_a_small_graph_resumes_with_the_rows_that_it_began_with(
    hopmill, tmp_path, monkeypatch, began_searching
):
    """Hopmill 0.1 searched every graph for the rows that its hops need."""
    graph = random_graph(0, nodes=300, edges=400, targets=6)
    raw = graph.write_binary(tmp_path / "toy")
    chosen = {"store.chunk_bytes": "1MiB", "store.lost_seconds": 0}
    with monkeypatch.context() as patch:
        if began_searching:
            patch.setattr(reach, "LEAST_SEARCHED_BLOCKS", 0)
        rows = reach.Reach.rows

        def until_the_last_hop(self, hop, block):
            if hop == 3:
                raise OSError
            return rows(self, hop, block)

        patch.setattr(reach.Reach, "rows", until_the_last_hop)
        hopmill.run(raw, settings=chosen, status=1)
    stored = {path.name for path in hopmill.store().glob("neighbor2seq*/*")}
    assert ("hop2-mass-others" in stored, "within1" in stored) == (True, began_searching)
    hopmill.run(raw, settings=chosen)
    assert_bundle_matches(hopmill.bundle(), graph)
