"""The one retry loop."""

import weakref

import pytest

from pipeline import retries


def test_pauses_start_anew_after_progress_and_then_run_out(monkeypatch):
    pauses = []
    monkeypatch.setattr("time.sleep", pauses.append)

    def fail():
        raise OSError("stale")

    with pytest.raises(OSError, match="stale"):
        retries.retrying(fail, lambda _: True, (1, 5, 20), lambda: int(len(pauses) >= 2))
    assert pauses == [1, 5, 1, 5, 20]


def test_a_failed_attempts_memory_is_freed_before_the_next():
    slabs = []

    def attempt():
        if slabs:
            return slabs[0]()
        slabs.append(weakref.ref(slab := set()))
        raise OSError(len(slab))

    assert retries.retrying(attempt, lambda _: True, [0], int) is None
