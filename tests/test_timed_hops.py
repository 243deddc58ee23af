"""Timed rows against an enumeration of walks, and what must not change them."""

import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from hopmill.bundle import Split
from pipeline.kernels import timed as kernels
from pipeline.stages.timed_hops.sweep import Sweep
from tests.support.commands import Hopmill, digests, ran
from tests.support.event_logs import Log, assert_matches_the_walks, rows_of, swept
from tests.support.tables import manifest_of

FORMULA_1 = Path(__file__).parents[2] / "shared/data/tables/formula1-top3"
# A block then has about 32 edges, and a lane a few columns.
TINY_CHUNKS = {"store.chunk_bytes": 512}
FEW_COLUMNS = {"neighbor2seq.half_lives": "4d", "store.chunk_bytes": 1024}
WHOLE = {"store.chunk_bytes": "16MiB"}


def bundle_of(log, folder, *options, settings=WHOLE):
    hopmill = Hopmill(folder / "root", is_plain=False)
    hopmill.run(log.write(folder / "toy"), *options, settings=settings)
    return hopmill.bundle()


def assert_same_rows(bundle, other, rows=slice(None)):
    pd.testing.assert_frame_equal(rows_of(bundle), rows_of(other))
    assert manifest_of(bundle)["columns"] == manifest_of(other)["columns"]
    for name, values in swept(bundle).items():
        np.testing.assert_array_equal(values[rows], np.load(other / name)[rows], name)


@settings(max_examples=10, phases=[Phase.generate])
@given(
    seed=st.integers(0, 1000),
    names=st.sampled_from(
        [("pays", "buys", "knows"), ("pays", "buys"), ("knows", "buys"), ("pays",)]
    ),
    times=st.sampled_from([3, 20, 1, 200]),
    hops=st.sampled_from([2, 3, 1, 0]),
    direction=st.sampled_from(["undirected", "in", "out"]),
    is_weighted=st.booleans(),
    has_table=st.booleans(),
    chunk_bytes=st.sampled_from([512, 4096]),
)
def test_rows_are_the_sums_over_walks_that_go_forward_in_time(
    tmp_path_factory, seed, names, times, hops, direction, is_weighted, has_table, chunk_bytes
):
    log = Log.random(seed, names, times=times, rows=9, is_weighted=is_weighted)
    log = log.with_users() if has_table else log
    chosen = {
        "neighbor2seq.hops": hops,
        "csr.direction": direction,
        "store.chunk_bytes": chunk_bytes,
    }
    folder = tmp_path_factory.mktemp("walks")
    assert_matches_the_walks(log, bundle_of(log, folder, settings=chosen))
    assert Hopmill(folder / "root").problems() == {}


def later(frame, time):
    return frame["time"] >= time


def deleted(frame, time):
    return frame[~later(frame, time)]


def altered(frame, time):
    changed = frame.assign(amount=frame["amount"] * 1e6, source=frame["source"][::-1].to_numpy())
    return frame.mask(later(frame, time), changed)


def added(frame, time, new):
    """At the top of the file, and with `new` after some ids, so that the nodes are renumbered."""
    more = pd.concat([frame] * 3, ignore_index=True)
    more["time"] = time + np.arange(len(more)) % 2
    more.loc[::3, "source"] += new
    more.loc[1::4, "target"] += new
    return pd.concat([more.assign(amount=1e9), frame])


@pytest.mark.parametrize("has_table", [False, True])
@settings(max_examples=2, phases=[Phase.generate])
@given(seed=st.integers(0, 1000), days_after_training=st.integers(0, 3))
def test_no_row_depends_on_an_edge_at_or_after_its_time(
    tmp_path_factory, has_table, seed, days_after_training
):
    log = Log.random(seed, ("pays", "buys", "knows"), rows=30, is_weighted=True)
    log = log.with_users() if has_table else log
    bundle = bundle_of(log, tmp_path_factory.mktemp("before"))
    times, is_train = rows_of(bundle)["time"], np.load(bundle / "split.npy") == Split.TRAIN
    time = int(times[is_train].max()) + days_after_training
    for change in (deleted, altered, partial(added, new="" if has_table else "-new")):
        other = bundle_of(log.changed(partial(change, time=time)), tmp_path_factory.mktemp("after"))
        assert_same_rows(bundle, other, times <= time)
        assert not np.array_equal(np.load(bundle / "hop_1.npy"), np.load(other / "hop_1.npy"))


def test_the_order_of_the_files_rows_does_not_matter(tmp_path):
    log = Log.random(0, ("pays", "buys", "knows"), times=5, rows=30, is_weighted=True)
    bundle, other = bundle_of(log, tmp_path / "a"), bundle_of(log.shuffled(), tmp_path / "b")
    assert_same_rows(bundle, other)
    for name in ("labels.npy", "split.npy", "ids.parquet"):
        assert digests(bundle)[name] == digests(other)[name]


def test_blocks_lanes_workers_and_the_budget_change_no_bit(tmp_path, hopmill):
    log = Log.random(1, ("pays",), edges=100, times=4)
    least = hopmill.least_budget(log.write(tmp_path / "toy"), settings=TINY_CHUNKS)
    narrow = bundle_of(log, tmp_path / "a", "--memory", least, "--workers", 1, settings=TINY_CHUNKS)
    assert_same_rows(narrow, bundle_of(log, tmp_path / "b"))


def test_a_hop_that_has_decayed_to_nothing_is_absent_and_not_noise(tmp_path):
    log = Log.random(2, ("pays",), times=10)
    rows = pd.DataFrame({"id": "user0", "time": range(100, 170), "label": np.arange(70) % 2})
    chosen = WHOLE | {"neighbor2seq.half_lives": "1d"}
    bundle = bundle_of(replace(log, labels=rows), tmp_path, settings=chosen)
    hop = pd.DataFrame(np.load(bundle / "hop_1.npy"), columns=manifest_of(bundle)["feature_names"])
    sums, mask = hop["pays.out.amount.mean.1d"], hop["type=user.1d"]
    assert 0 < (mask > 0).sum() < len(mask)
    assert (sums[mask == 0] == 0).all()
    np.testing.assert_allclose((sums / mask)[mask > 0], sums[0] / mask[0], rtol=1e-6)


@pytest.mark.parametrize(
    ("gap", "expected"),
    [(1, ["1d", "7d", "50d"]), (10, ["5d", "20d", "80d"]), (1 / 24, ["1h", "1d", "50d"])],
)
def test_the_half_lives_follow_the_pace_of_the_training_period(hopmill, toy, gap, expected):
    times = np.arange(0, 400, gap)
    pays = pd.DataFrame({"source": "user0", "target": "user1", "time": times})
    rows = pd.DataFrame({"id": "user0", "time": [400, 500], "label": [0, 1]})
    hopmill.run(Log({"pays": pays}, rows).write(toy), settings=WHOLE)
    masks = manifest_of(hopmill.bundle())["feature_names"][1:4]
    assert masks == [f"type=user.{half_life}" for half_life in expected]


def test_it_resumes_in_the_middle_of_a_sweep(hopmill, toy, monkeypatch):
    log, chosen = (
        Log.random(3, ("pays",), edges=300, rows=6),
        FEW_COLUMNS | {"neighbor2seq.hops": 1},
    )
    log.write(toy)
    begun, sweep, begin, calls = [], kernels.sweep, Sweep._begin, iter(range(3))

    def failing(*arguments):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        sweep(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(kernels, "sweep", failing)
        stopping = chosen | {"store.lost_seconds": 0}
        hopmill.run(toy, "--workers", 1, settings=stopping, status=1)
    (state,) = (path for path in hopmill.store().glob("neighbor2seq*/*-state*/0"))
    assert state.parent.name == "lane0-state3"
    monkeypatch.setattr(Sweep, "_begin", lambda *a: begun.append(a[1].name) or begin(*a))
    hopmill.run(toy, settings=chosen)
    assert "lane0" not in begun
    assert "lane1" in begun
    assert not list(hopmill.store().glob("neighbor2seq*/*-state*/0"))
    assert_matches_the_walks(log, hopmill.bundle())


def test_what_is_lost_is_made_again(hopmill, toy):
    Log.random(4, ("pays",), edges=200, rows=6).write(toy)
    chosen = FEW_COLUMNS | {"store.keep_bytes": 0}
    hopmill.run(toy, settings=chosen)
    expected = digests(hopmill.bundle())
    for chunk in ("csr/times/1", "ingest/row-times/0"):
        (hopmill.store() / chunk).write_bytes(b"damaged")
    shutil.rmtree(hopmill.bundle())
    hopmill.run(toy, settings=chosen)
    assert digests(hopmill.bundle()) == expected
    assert hopmill.problems() == {}
    assert ran(hopmill.run(toy, settings=chosen | {"neighbor2seq.hops": 1})) == ["neighbor2seq"]
    assert digests(hopmill.bundle())["hop_1.npy"] == expected["hop_1.npy"]


def test_verify_finds_a_sweep_that_lets_a_row_see_its_own_time(hopmill, toy, monkeypatch):
    sweep = kernels.sweep
    monkeypatch.setattr(kernels, "sweep", lambda *a: sweep(*a[:-2], a[-2] + 1, a[-1]))
    hopmill.run(Log.random(5, times=5).write(toy), settings=WHOLE)
    assert hopmill.problems()["bundles/hops/hop_1.npy"] == "wrong"


def test_the_plan_is_near_the_run(hopmill, toy):
    Log.random(7, edges=3000, times=500, rows=2000).write(toy)
    chosen = {"store.chunk_bytes": 1 << 16}
    planned, done = (hopmill.pipeline(each, toy, settings=chosen) for each in ("plan", "run"))
    for name, stage in done["stages"].items():
        assert 0.5 < planned["stages"][name]["units_total"] / stage["units_run"] < 2
    bundle_bytes = sum(path.stat().st_size for path in hopmill.bundle().iterdir())
    assert bundle_bytes < planned["peak_disk_bytes"]


@pytest.mark.skipif(not FORMULA_1.exists(), reason="the shared tables are not here")
def test_formula_1_runs_as_it_is(hopmill):
    result = hopmill.invoke("pipeline", "run", "--dataset", FORMULA_1)
    assert "half-lives 30d, 200d, 2000d" in result.stderr
    assert len(rows_of(hopmill.bundle(FORMULA_1.name))) == 2662
