"""Signals, failing disks, other runs at the same time, and the log."""

import errno
import itertools
import json
import os
import resource
import signal
import subprocess
import sys
import threading
import time

import pytest
import torch

from hopmill import locks
from pipeline.engine import arrays
from pipeline.jobs import run
from tests.support.commands import SMALL_CHUNKS, Hopmill, assignments, bundle_digests, ran
from tests.support.oracle import assert_bundle_matches
from tests.test_resume import failing_after
from trainer.runs.folder import Run
from trainer.training.loop import Loop

# The hops of this process stop at a file, until that is removed.
GATED = """
import sys, time
from pathlib import Path
from pipeline.cli import main
from pipeline.stages.neighbor2seq import step

gate, propagate = Path(sys.argv.pop(1)), step.propagate

def gated(*arguments):
    gate.with_suffix(".reached").touch()
    while gate.exists():
        time.sleep(0.01)
    return propagate(*arguments)

step.propagate = gated
main()
"""


def wait_until(condition, process):
    while not condition():
        assert process.poll() is None, process.communicate()
        time.sleep(0.01)


@pytest.fixture
def held(hopmill, raw, tmp_path):
    """A process in the middle of neighbor2seq. It goes on when its `gate` is unlinked."""
    (gate := tmp_path / "gate").touch()
    job = ["--dataset", raw, "--root", hopmill.root, "--stage", hopmill.stage]
    command = [sys.executable, "-c", GATED, gate, "run", *job, *assignments(SMALL_CHUNKS)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        process.gate = gate
        wait_until(gate.with_suffix(".reached").exists, process)
        yield process
        process.kill()


def finish(process):
    process.gate.unlink()
    assert process.wait(timeout=120) == 0, process.stderr.read()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_ends_even_a_task_that_never_would(hopmill, graph, raw, held, number):
    held.send_signal(number)
    message = held.communicate(timeout=60)[1]
    assert (held.returncode, "Traceback" in message) == (1, False)
    assert "Finished work is kept: repeat the command" in message
    assert ran(hopmill.run(raw)) == ["neighbor2seq"]
    assert_bundle_matches(hopmill.bundle(), graph)


def test_a_second_run_is_told_who_holds_the_stage(hopmill, raw, held):
    for chosen in ({}, {"neighbor2seq.hops": 2}):
        message = hopmill.run(raw, settings=chosen, status=1)
        assert f"The stage neighbor2seq of toy is being written by process {held.pid} on" in message
    for command in ("verify", "clean"):
        result = hopmill.invoke("pipeline", command, "--dataset", "toy", status=1)
        assert f"process {held.pid} on" in result.stderr
    assert hopmill.states(raw)["neighbor2seq"] == "partial"
    finish(held)


@pytest.mark.parametrize("options", [["--wait"], ["--variant", "same"]])
def test_a_second_run_may_wait_and_share_the_result(hopmill, graph, raw, held, options):
    job = ["--dataset", raw, "--stage", hopmill.stage, *assignments(SMALL_CHUNKS), "--json"]
    second = hopmill.start("pipeline", "run", *job, *options)
    assert any(f"being written by process {held.pid}" in line for line in second.stderr)
    finish(held)
    report = json.loads(second.communicate(timeout=120)[0])
    assert report["stages"]["neighbor2seq"]["units_run"] < 20
    assert_bundle_matches(hopmill.bundle(variant=options[1] if options[1:] else None), graph)


def test_other_variants_and_stages_run_side_by_side(hopmill, graph, raw, held):
    inwards = {"csr.direction": "in", "store.keep_bytes": 0}
    assert ran(hopmill.run(raw, "--variant", "in", settings=inwards)) == ["csr", "neighbor2seq"]
    assert ran(hopmill.run(raw, "--stage", "ppr")) == ["partition", "coarsen", "ppr"]
    hopmill.run(raw, "--stage", "csr", settings={"csr.direction": "out"})
    finish(held)
    assert_bundle_matches(hopmill.bundle(), graph)
    assert_bundle_matches(hopmill.bundle(variant="in"), graph, "in")
    assert ran(hopmill.run(raw, "--variant", "in", settings=inwards)) == ran(hopmill.run(raw)) == []
    assert hopmill.problems() == {}


def test_a_dead_holder_blocks_nobody(hopmill, graph, raw, held):
    held.kill()
    held.wait()
    hopmill.run(raw)
    assert_bundle_matches(hopmill.bundle(), graph)
    assert not (hopmill.store() / ".locks").exists()


def test_a_holder_on_another_host_is_known_by_its_heartbeat(tmp_path, monkeypatch):
    """Each host has a lock file of its own, as on a file system that locks on one host only."""
    monkeypatch.setattr(locks, "HEARTBEAT_S", 0.05)
    file_lock, path, note = locks.FileLock, tmp_path / "lock", tmp_path / "lock-holder"

    def move_to(host):
        monkeypatch.setattr(locks.socket, "gethostname", lambda: host)
        monkeypatch.setattr(locks, "FileLock", lambda _, **kw: file_lock(tmp_path / host, **kw))

    move_to("node1")
    with locks.holding(path, "It"):
        move_to("node2")
        with pytest.raises(locks.HeldError, match="on node1"), locks.holding(path, "It"):
            pass
        last_note = note.read_text()
    note.write_text(last_note)  # As if node1 had died.
    with locks.holding(path, "It"):
        assert "on node2" in locks.holder_of(path)


def test_a_write_that_the_system_refuses_names_its_file(hopmill, graph, raw):
    job = ["--dataset", raw, "--stage", hopmill.stage]
    limit = resource.RLIMIT_FSIZE, (10_000, 10_000)
    process = hopmill.start("pipeline", "run", *job, preexec_fn=lambda: resource.setrlimit(*limit))
    message = process.communicate(timeout=120)[1]
    assert (process.returncode, "Traceback" in message) == (1, False)
    assert f"File too large: '{hopmill.store()}/ingest/" in message
    assert not list(hopmill.root.rglob("*.tmp"))
    hopmill.invoke("pipeline", "run", *job)
    assert_bundle_matches(hopmill.bundle(), graph)


@pytest.mark.parametrize("function", ["fsync", "replace"])
def test_a_full_disk_is_a_clear_error_and_can_be_cleaned(
    hopmill, graph, raw, monkeypatch, function
):
    full = OSError(errno.ENOSPC, "No space left on device")
    with monkeypatch.context() as patch:
        patch.setattr(os, function, failing_after(150, getattr(os, function), full))
        assert "The disk or the quota is full" in hopmill.run(raw, status=1)
    assert hopmill.run(raw)["stages"]["ingest"]["units_run"] == 0
    assert_bundle_matches(hopmill.bundle(), graph)


@pytest.mark.parametrize(("owner", "name"), [(arrays, "read_at"), (os, "fsync"), (os, "replace")])
def test_a_passing_error_is_retried(hopmill, raw, tmp_path, monkeypatch, owner, name):
    (calm := Hopmill(tmp_path / "calm")).run(raw)
    monkeypatch.setattr(run, "PAUSES_S", (0, 0))
    calls, function = itertools.count(1), getattr(owner, name)

    def flaky(*arguments):
        if next(calls) in (30, 31, 70, 110):
            raise OSError(errno.ESTALE, "Stale file handle")
        return function(*arguments)

    monkeypatch.setattr(owner, name, flaky)
    hopmill.run(raw, "--workers", 1)
    assert next(calls) > 110
    assert bundle_digests(hopmill) == bundle_digests(calm)


def test_an_error_that_does_not_pass_ends_the_run(hopmill, raw, monkeypatch):
    monkeypatch.setattr(run, "PAUSES_S", (0, 0))
    broken = OSError(errno.EIO, "Input/output error")
    monkeypatch.setattr(arrays, "read_at", failing_after(5, arrays.read_at, broken))
    assert hopmill.run(raw, status=1).count("Input/output error") == 3


def test_each_run_appends_to_the_log(hopmill, raw):
    hopmill.run(raw, "--stage", "csr")
    hopmill.run(raw, "--memory", "1MB", settings={"neighbor2seq.hops": 5}, status=2)
    lines = [
        json.loads(line) for line in (hopmill.root / "toy/pipeline.log").read_text().splitlines()
    ]
    events = ["started", "stage finished", "stage finished", "finished", "started", "failed"]
    assert [line["event"] for line in lines] == events
    assert lines[4]["settings"]["neighbor2seq.hops"] == 5
    assert lines[4]["versions"]["hopmill"]
    assert (lines[2]["stage"], lines[2]["seconds"] > 0) == ("csr", True)
    assert lines[2]["peak_memory_bytes"] > 50_000_000
    assert "too small" in lines[5]["cause"]


def weights_of(run_folder):
    return torch.load(run_folder / "seed-0" / "checkpoint.pt")["weights"]


@pytest.mark.parametrize("model", ["conv", "seignn"])
@pytest.mark.parametrize(
    ("name", "calls"), [("_step", 1), ("_step", 4), ("_step", 5), ("_validate", 1)]
)
def test_sigterm_saves_the_very_step_that_training_was_at(
    hopmill, raw, tmp_path, monkeypatch, model, name, calls
):
    if threading.current_thread() is not threading.main_thread():
        pytest.skip("only the main thread gets signals")
    hopmill.run(raw, "--stage", "ppr" if model == "seignn" else "neighbor2seq")
    chosen, steps = {"epochs": 3, "batch_size": 4}, []
    hopmill.trainer("fit", "--out", tmp_path / "calm", settings=chosen)
    function, step, counter = getattr(Loop, name), Loop._step, itertools.count()

    def signalling(*arguments, **keywords):
        if next(counter) == calls:
            signal.raise_signal(signal.SIGTERM)
        return function(*arguments, **keywords)

    with monkeypatch.context() as patch:
        patch.setattr(Loop, name, signalling)
        said = hopmill.trainer("fit", "--out", tmp_path / "run", settings=chosen, status=1)
    assert f"saved a checkpoint. To go on from it, give --out {tmp_path / 'run'}" in said
    monkeypatch.setattr(Loop, "_step", lambda *a, **k: steps.append(1) or step(*a, **k))
    hopmill.trainer("fit", "--out", tmp_path / "run", settings=chosen)
    assert len(steps) == 9 - (calls + 1 if name == "_step" else 6)
    torch.testing.assert_close(
        weights_of(tmp_path / "run"), weights_of(tmp_path / "calm"), rtol=0, atol=0
    )
    resumed, calm = (Run(tmp_path / run).history(0) for run in ("run", "calm"))
    untimed = {"seconds": 0, "waiting_seconds": 0, "timed_share": 0}
    assert [epoch | untimed for epoch in resumed] == [epoch | untimed for epoch in calm]
