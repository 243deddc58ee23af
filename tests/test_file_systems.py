"""Disks that are full, read-only, shared between hosts, or without locks or direct transfers."""

import errno
import fcntl
import io
import mmap
import os
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import numpy as np
import pytest

from hopmill import files, locks
from pipeline.engine import direct
from pipeline.engine.bundle_files import BundleArray
from tests.support.commands import digests, ran
from tests.support.graphs import flip_byte

ONE_HOP = {"neighbor2seq.hops": 1}


@pytest.fixture
def graph(small_graph):
    return small_graph


def failing(number):
    def fail(*_arguments, **_keywords):
        raise OSError(number, os.strerror(number))

    return fail


@contextmanager
def refusing(root, number, calls, until=lambda: False):
    """Under the root, nothing can be opened for writing, and these calls of `os` fail too."""

    def guard(function, is_write=lambda *_, **__: True):
        def guarded(path, *arguments, **keywords):
            if str(path).startswith(str(root)) and is_write(*arguments, **keywords) and not until():
                raise OSError(number, os.strerror(number), str(path))
            return function(path, *arguments, **keywords)

        return guarded

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(io, "open", guard(io.open, lambda mode="r", *_, **__: mode not in "rb"))
        patch.setattr(os, "open", guard(os.open, lambda flags, *_, **__: flags & os.O_ACCMODE))
        for name in calls:
            patch.setattr(os, name, guard(getattr(os, name)))
        yield


def test_clean_makes_room_on_a_full_disk_before_it_writes(hopmill, raw):
    hopmill.run(raw, settings=ONE_HOP)
    with refusing(hopmill.root, errno.ENOSPC, [], until=lambda: not hopmill.bundle().exists()):
        assert hopmill.clean("--stage", "neighbor2seq")["freed_bytes"] > 0
    assert hopmill.problems() == {}


def test_clean_works_even_if_the_disk_stays_full(hopmill, raw):
    hopmill.run(raw, settings=ONE_HOP)
    with refusing(hopmill.root, errno.EDQUOT, []):
        assert hopmill.clean()["freed_bytes"] > 0
    assert ran(hopmill.run(raw, settings=ONE_HOP)) == []
    hopmill.clean()
    assert hopmill.problems() == {}


@pytest.mark.parametrize("number", [errno.EROFS, errno.EACCES])
def test_a_read_only_root_can_be_verified_and_planned(hopmill, raw, number):
    hopmill.run(raw, settings=ONE_HOP)
    read_only = hopmill.root, number, ["mkdir", "replace", "unlink"]
    for path in (*raw.rglob("*.gz"), *hopmill.bundle().iterdir()):
        path.touch()  # As in a copy, so that there are new times to note.
    with refusing(*read_only):
        assert hopmill.problems() == {}
        assert set(hopmill.states(raw, settings=ONE_HOP).values()) == {"done"}
        assert hopmill.pipeline("plan", raw)["peak_disk_bytes"] > 0
    damaged = ["store/csr/indices/0", "store/csr/zarr.json", "bundles/hops/hop_1.npy"]
    for name in damaged:
        flip_byte(hopmill.root / "toy" / name, 0)
    before = digests(hopmill.root)
    with refusing(*read_only):
        assert hopmill.problems() == dict.fromkeys(damaged, "damaged")
    assert digests(hopmill.root) == before


@pytest.fixture
def no_flock(monkeypatch):
    monkeypatch.setattr(fcntl, "flock", failing(errno.ENOSYS))
    monkeypatch.setattr(locks, "HEARTBEAT_S", 0.02)


def leave_note(lock, old="", new=""):
    """As a killed holder would, with this change to its text."""
    note = lock.with_name(lock.name + locks.NOTE_SUFFIX)
    with locks.holding(lock, "It"):
        text = note.read_text()
    note.write_text(text.replace(old, new))
    return note


def test_without_flock_a_holder_keeps_others_out_until_it_dies(tmp_path, no_flock, monkeypatch):
    path = tmp_path / "lock"
    with locks.holding(path, "It"):
        left_behind = {file: file.read_bytes() for file in tmp_path.iterdir()}
        for host in (socket.gethostname(), "node2"):
            monkeypatch.setattr(socket, "gethostname", lambda host=host: host)
            with pytest.raises(locks.HeldError, match=str(os.getpid())), locks.holding(path, "It"):
                pass
    for file, content in left_behind.items():
        file.write_bytes(content)
    with locks.holding(path, "It"):
        assert "on node2" in locks.holder_of(path)


def test_without_flock_a_dead_holder_on_this_host_is_not_waited_for(
    tmp_path, no_flock, monkeypatch
):
    (ended := subprocess.Popen(["true"])).wait()
    leave_note(tmp_path / "lock", f"pid={os.getpid()}", f"pid={ended.pid}")
    monkeypatch.setattr(locks.time, "sleep", None)
    assert locks.holder_of(tmp_path / "lock") is None


def test_a_holder_that_could_not_take_the_flock_keeps_out_one_who_can(tmp_path, monkeypatch):
    monkeypatch.setattr(locks, "HEARTBEAT_S", 0.05)
    with ExitStack() as held:
        with monkeypatch.context() as patch:
            patch.setattr(fcntl, "flock", failing(errno.ENOSYS))
            held.enter_context(locks.holding(tmp_path / "lock", "It"))
        assert str(os.getpid()) in locks.holder_of(tmp_path / "lock")


@pytest.mark.parametrize("version", ["0.1", "this"])
@pytest.mark.parametrize("disk", ["writable", "full", "read-only"])
def test_a_note_from_this_host_is_not_waited_for_once_its_flock_is_free(
    tmp_path, monkeypatch, version, disk
):
    """Even though some process has the holder's number, as one may after a restart."""
    note = leave_note(path := tmp_path / "lock")
    if version == "0.1":
        note.write_text(f"{socket.gethostname()}\n{os.getpid()}\n0a1b\n7")
    if disk != "writable":
        monkeypatch.setattr(os, "write", failing(errno.ENOSPC))
    if disk == "read-only":
        monkeypatch.setattr(os, "unlink", failing(errno.EROFS))
    monkeypatch.setattr(locks.time, "sleep", None)
    with locks.holding(path, "It"):
        pass
    assert note.exists() == (disk == "read-only")


@pytest.mark.parametrize("clock_s", [-(10**6), 10**6])
def test_a_dead_holder_elsewhere_is_watched_once_whatever_its_clock(tmp_path, monkeypatch, clock_s):
    monkeypatch.setattr(locks, "HEARTBEAT_S", 0.01)
    for name in "ab":
        note = leave_note(tmp_path / name, "host=", f"host=node{clock_s}")
        os.utime(note, (time.time() + clock_s,) * 2)
    started = time.monotonic()
    assert locks.holder_of(tmp_path / "a") is None
    assert time.monotonic() - started > locks.SILENT_BEATS * locks.HEARTBEAT_S
    monkeypatch.setattr(locks.time, "sleep", None)
    assert locks.holder_of(tmp_path / "b") is None


def test_a_run_needs_no_flock(hopmill, raw, no_flock):
    hopmill.run(raw, "--stage", "ingest")
    assert hopmill.problems() == {}


def noting(fdopen, flags):
    def opened(descriptor, *rest):
        flags.append(fcntl.fcntl(descriptor, fcntl.F_GETFL))
        return fdopen(descriptor, *rest)

    return opened


def test_a_worker_writes_its_share_of_a_bundles_file_synchronously(tmp_path, monkeypatch):
    """Or an NFS client would widen the write to whole pages, and so over another worker's rows."""
    array = BundleArray.whole("int64", (9,), lambda: np.arange(9))
    array.create(path := tmp_path / "rows.npy")
    flags = []
    monkeypatch.setattr(direct, "among_hosts", SimpleNamespace(is_set=lambda: True))
    monkeypatch.setattr(os, "fdopen", noting(os.fdopen, flags))
    array.work(path)[0].run()
    assert [bool(each & os.O_DSYNC) for each in flags] == [True]
    assert np.load(path).tolist() == list(range(9))


@pytest.mark.skipif(not hasattr(os, "O_DIRECT"), reason="direct transfers are Linux's")
@pytest.mark.parametrize("refused", ["pwrite", "preadv"])
def test_the_cache_takes_over_when_a_direct_transfer_is_refused(tmp_path, monkeypatch, refused):
    assert direct.ALIGNMENT % mmap.PAGESIZE == 0
    (path := tmp_path / "file").touch()
    data = np.random.default_rng(0).integers(256, size=2 * direct.LEAST_BYTES + 7, dtype=np.uint8)
    monkeypatch.setattr(direct, "_is_fast", {path.stat().st_dev: True})
    monkeypatch.setattr(os, refused, failing(errno.EINVAL))
    direct.write_at(path, 5, len(data), [data])
    assert direct.read_at(path, 5, out := np.empty_like(data))
    assert out.tobytes() == data.tobytes()
    assert not direct._bypasses(path, len(data))


def test_macos_flushes_the_drives_own_cache_where_it_can(tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", lambda _, command: calls.append(command))
    monkeypatch.setattr(os, "fsync", lambda _: calls.append("fsync"))
    files.write_text(tmp_path / "file", "text")
    monkeypatch.setattr(fcntl, "fcntl", failing(errno.ENOTSUP))
    files.write_text(tmp_path / "file", "text")
    assert calls == [51, 51, "fsync", "fsync"]  # The file, and then its folder.


@pytest.mark.parametrize("kind", ["tmpfs", "ext4"])
def test_scratch_in_memory_is_warned_of(hopmill, raw, tmp_path, monkeypatch, kind):
    mounts = {"/": "tmpfs", tmp_path.resolve() / "node": kind}
    listed = [SimpleNamespace(mountpoint=place, fstype=each) for place, each in mounts.items()]
    monkeypatch.setattr(files.psutil, "disk_partitions", lambda all: listed)
    options = ["--dataset", raw, "--stage", "ingest", "--scratch", tmp_path / "node"]
    said = hopmill.invoke("pipeline", "run", *options).stderr
    assert ("is in memory" in said) == (kind == "tmpfs")
