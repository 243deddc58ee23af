"""Reading times, timed rows' labels and splits, `ingest.as_of`, and scoring as of now."""

import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import yaml

from hopmill.bundle import Bundle, Split
from tests.support.commands import assignments, digests
from tests.support.event_logs import START, Log, assert_matches_the_walks, rows_of, swept
from tests.support.tables import manifest_of, write_files

WHOLE = {"store.chunk_bytes": "16MiB"}
EDGES = "source,target,when\na,b,{}\nb,c,{}\n"
LABELS = "id,when,label\na,{0},0\nb,{0},1\na,{1},1\nb,{1},0\n"
TIMED = "edges: {files: edges.csv, time: when}\nlabels: {files: labels.csv, time: when}\n"
DAYS = ("2020-03-14", "2020-03-15")


def small(toy, edges=DAYS, labels=DAYS, description=TIMED, **files):
    usual = {"edges_csv": EDGES.format(*edges), "labels_csv": LABELS.format(*labels)}
    return write_files(toy, **usual | {"dataset_yaml": description} | files)


def said(hopmill, folder, *options, **settings):
    return hopmill.invoke("pipeline", "run", "--dataset", folder, *options, **settings).stderr


def test_a_row_within_a_day_must_say_whether_it_sees_that_day_s_edges(hopmill, toy, refused):
    mornings = [f"{day} 09:00" for day in DAYS]
    refused(small(toy, labels=mornings), "line 2", "day_end: true")
    for day_end, degrees in (("true", [0, 0, 1, 1]), ("false", [1, 1, 1, 2])):
        description = TIMED.replace("edges.csv,", f"edges.csv, day_end: {day_end},")
        hopmill.run(small(toy, labels=mornings, description=description), settings=WHOLE)
        assert sorted(swept(hopmill.bundle())["degree.npy"]) == degrees


@pytest.mark.parametrize("units", [(1, 1000), (1000, 1)])
def test_times_in_two_units_are_refused(toy, refused, units):
    edges, labels = ([unit * 1_600_000_000, unit * 1_600_086_400] for unit in units)
    refused(small(toy, edges, labels), "different units")


def test_one_time_s_labels_are_all_for_testing_under_like(hopmill, toy):
    hopmill.run(small(toy), settings=WHOLE)
    small(toy, labels_csv="id,when,label\na,2020-03-16,0\nb,2020-03-16,1\n")
    hopmill.run(toy, "--like", hopmill.bundle(), "--name", "later", settings=WHOLE)
    assert set(Bundle(hopmill.bundle("later")).array("split")) == {Split.TEST}


def test_days_in_a_zone_stay_days(hopmill, toy):
    days = ("2020-03-28", "2020-03-29")  # The second has 23 hours there.
    hopmill.run(small(toy, days, days, f"{TIMED}time_zone: Europe/Paris\n"), settings=WHOLE)
    assert set(times_of(hopmill).dt.strftime("%F %R")) == {f"{day} 00:00" for day in days}
    now = WHOLE | {"ingest.score_now": True}
    hopmill.run(toy, "--like", hopmill.bundle(), "--name", "now", settings=now)
    times = pd.read_parquet(hopmill.bundle("now") / "ids.parquet")["time"]
    assert set(times.dt.strftime("%F %R")) == {"2020-03-30 00:00"}


def times_of(hopmill):
    return pd.read_parquet(hopmill.bundle() / "ids.parquet")["time"]


@pytest.mark.parametrize(
    ("edges", "labels", "more", "first"),
    [
        (DAYS, DAYS, "", "2020-03-14"),
        (("14/03/2020", "15/03/2020"), ("3/14/2020 12:00 AM", "3/15/2020"), "", "2020-03-14"),
        (("20200314", "20200315"), ("14 Mar 2020", "March 15 2020"), "", "2020-03-14"),
        (
            ("20200314143005", "202003151430"),
            ("2020-03-14 14:30:05", "2020-03-15 14:30"),
            "",
            "2020-03-14 14:30:05",
        ),
        (
            ("2020-03-14T10:00:00.123456+02:00", "2020-03-14 03:00:00.123457-05:00"),
            ("2020-03-14T08:00:00.123456Z", "2020-03-14 08:00:00.123457 UTC"),
            "",
            "2020-03-14 08:00:00.123456+00:00",
        ),
        (
            ("2020-03-13T23:00:00Z", "2020-03-15 00:00"),
            DAYS,
            "time_zone: Europe/Paris",
            "2020-03-13 23:00+00:00",
        ),
        (("-0.5", "1e3"), ("-.5", "1000"), "", -0.5),
    ],
)
def test_one_moment_is_one_time_however_it_is_written(hopmill, toy, edges, labels, more, first):
    """Each label has the time of an edge, and so sees only the one before it."""
    hopmill.run(small(toy, edges, labels, TIMED + more), settings=WHOLE)
    assert np.load(hopmill.bundle() / "degree.npy").tolist() == [0, 0, 1, 1]
    assert times_of(hopmill)[0] == (first if isinstance(first, float) else pd.Timestamp(first))


def test_parquet_and_unix_times_are_compared_with_text(hopmill, toy):
    stamps = pd.to_datetime(["2020-03-14 01:00", "2020-03-15 01:00"]).tz_localize("Europe/Paris")
    description = TIMED.replace("edges.csv", "edges.parquet")
    description = description.replace("labels.csv,", "labels.csv, time_format: unix_seconds,")
    small(toy, labels=[int(each.timestamp()) for each in stamps], description=description)
    pd.read_csv(toy / "edges.csv").assign(when=stamps).to_parquet(toy / "edges.parquet")
    hopmill.run(toy, settings=WHOLE)
    assert np.load(hopmill.bundle() / "degree.npy").tolist() == [0, 0, 1, 1]
    assert times_of(hopmill)[0] == stamps[0]


@pytest.mark.parametrize("kind", ["str", "int64", "float64"])
def test_digits_with_a_time_of_day_are_no_bare_days(hopmill, toy, kind):
    packed, description = (20200314080000, 20200315100000), TIMED.replace("edges.csv", "e.parquet")
    small(toy, packed, [f"{day} 09:00" for day in DAYS], description)
    pd.read_csv(toy / "edges.csv").astype({"when": kind}).to_parquet(toy / "e.parquet")
    hopmill.run(toy, settings=WHOLE)
    assert np.load(hopmill.bundle() / "degree.npy").tolist() == [1, 1, 1, 1]


ZONED = ("2020-03-14T00:00Z", "2020-03-15T00:00Z")


@pytest.mark.parametrize(
    ("files", "parts"),
    [
        ({"edges": ("03/04/2020", "04/04/2020")}, ["'03/04/2020'", "edges: {day_first: true}"]),
        ({"labels": ("03/04/2020", "04/04/2020")}, ["labels: {day_first: true}"]),
        ({"edges": ZONED}, ["edges.csv have a zone", "labels.csv none", "time_zone: UTC"]),
        ({"edges": (ZONED[0], DAYS[1]), "labels": ZONED}, ["time_zone: UTC"]),
        ({"edges": (1, 2)}, ["edges.time holds numbers", "time_format: unix_seconds"]),
        ({"edges": (DAYS[0], "")}, ["edges.csv, line 3", "the time is empty"]),
        ({"edges": (DAYS[0], "2020-02-30")}, ["line 3", "'2020-02-30' cannot be read"]),
        ({"edges": (20200228143000, 20200230143000)}, ["line 3", "'20200230143000' cannot be"]),
        ({"edges": ("soon", "later")}, ["'soon', which is neither a date nor a number"]),
        ({"edges": (1, "inf"), "labels": (1, 2)}, ["line 3", "out of range"]),
        ({"labels": (DAYS[0], DAYS[0])}, ["all have one time", "ingest.as_of"]),
        ({"labels_csv": LABELS.format(*DAYS) + "a,2020-03-14,1\n"}, ["line 6", "line 2", "duplic"]),
        ({"description": TIMED + "time_zone: Mars/Olympus"}, ["line 3: time_zone", "Europe/Paris"]),
        ({"description": TIMED.replace("time: when", "time: whence")}, ["no such column"]),
        ({"description": TIMED.replace("time: when", "time: source", 1)}, ["another use"]),
        ({"description": TIMED.partition("\n")[2]}, ["no table of edges has `time`"]),
        ({"description": TIMED.partition("\n")[0]}, ["duplicate", "under `time`"]),
        ({"split_csv": "id,split\na,train\nb,test\n"}, ["one split", "`split: none`"]),
    ],
)
def test_bad_times_are_explained(refused, toy, files, parts):
    refused(small(toy, **files), *parts, settings=WHOLE)


def test_a_zone_that_first_appears_far_down_is_refused(refused, toy):
    edges = "source,target,when\n" + "a,b,2020-03-14\n" * 5000 + "a,b,2020-03-14T00:00Z\n"
    refused(small(toy, edges_csv=edges), "line 5002", "time_zone: UTC", settings=WHOLE)


@pytest.mark.parametrize(
    ("key", "value", "reason"),
    [
        ("neighbor2seq.label_hops", 2, "would leak"),
        ("neighbor2seq.dtype", "float16", "wider range"),
        ("neighbor2seq.half_lives", "soon", "'soon': it must be auto, or up to 8"),
        ("inductive", True, "nothing after its time"),
        ("ingest.edge_counts", True, "after a row's time"),
        ("ingest.timed_rows", False, "The labels have `time`"),
        ("ingest.score_now", True, "needs --like"),
        ("ingest.as_of", "03/04/2020", "Write it as 2020-03-28"),
    ],
)
def test_a_setting_that_does_not_suit_timed_rows_says_why(refused, toy, key, value, reason):
    refused(small(toy), key, reason, settings={key: value})


def test_settings_of_time_are_refused_where_there_is_none(refused, raw, tables, tmp_path):
    for folder in (raw, tables.write(tmp_path / "tables")):
        refused(folder, "ingest.as_of", "`time`", settings={"ingest.as_of": 3})
        refused(folder, "is for timed rows", settings={"neighbor2seq.half_lives": 3})


def test_a_bare_run_skips_seignns_stages_and_asking_for_one_is_refused(hopmill, toy):
    assert "partition, coarsen, ppr: skipped. SEIGNN's" in said(hopmill, small(toy))
    manifest = Bundle(hopmill.bundle()).manifest
    assert (manifest.is_timed, manifest.hops, manifest.label_hops) == (True, 2, 0)
    assert "ppr cannot run: SEIGNN's" in hopmill.run(toy, "--stage", "ppr", status=2)
    shutil.rmtree(toy)
    assert "neighbor2seq: done" in said(hopmill, toy, "--set", "neighbor2seq.hops=3")


@pytest.mark.parametrize(("column", "times"), [("when", DAYS), ("timestamp", (5, 6))])
def test_an_unused_column_of_times_is_pointed_out(hopmill, toy, column, times):
    edges = EDGES.format(*times).replace("when", column)
    write_files(toy, edges_csv=edges, labels_csv="id,label\na,0\nb,1\n")
    message = said(hopmill, toy, "--stage", "ingest")
    assert f"looks like a time, and is not used as one. With `edges: {{time: {column}}}`" in message


def test_what_inspect_prints_gives_the_same_bundle(hopmill, toy):
    hopmill.run(Log.random(0).with_users().write(toy), settings=WHOLE)
    expected = digests(hopmill.bundle())
    printed = hopmill.invoke("pipeline", "inspect", "--dataset", toy).stdout
    assert yaml.safe_load(printed)["labels"]["time_format"] == "dates"
    (toy / "dataset.yaml").write_text(printed)
    hopmill.run(toy, settings=WHOLE)
    assert digests(hopmill.bundle()) == expected


def labelled_rows(hopmill):
    arrays = {name: np.load(hopmill.bundle() / f"{name}.npy") for name in ("split", "labels")}
    return rows_of(hopmill.bundle()).assign(split=arrays["split"], label=[*arrays["labels"]])


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (None, "11111122330"),
        (["train"] * 8 + ["test"] * 2 + [""], "11111122330"),
        (["valid"] + ["train"] * 10, "21111111111"),
    ],
)
def test_the_latest_rows_are_held_out_unless_a_split_is_given(hopmill, toy, given, expected):
    rows = pd.MultiIndex.from_product([range(11), ["user0", "user1", "new"]], names=["time", "id"])
    rows = rows.to_frame(index=False)
    rows["label"] = np.where(rows["time"] < 10, np.where(rows["id"] == "new", "fraud", "ok"), "")
    rows = rows.assign(split=np.repeat(given, 3)) if given else rows
    message = said(hopmill, replace(Log.random(0), labels=rows).shuffled().write(toy))
    found = labelled_rows(hopmill)
    assert "".join(map(str, found["split"])) == "".join(code * 3 for code in expected)
    assert (found["label"] == np.where(found["time"] < 10, found["id"] == "new", -1)).all()
    assert ("seen their future" in message) == (expected[0] == str(Split.VALID.value))


@pytest.mark.parametrize(
    ("task", "cells", "expected"),
    [
        ("regression", ["1.5", "-2", ""], [1.5, -2, np.nan]),
        ("multilabel", ["x;y", "y", "x"], [[1, 1], [0, 1], [1, 0]]),
    ],
)
def test_every_task_has_timed_rows(hopmill, toy, task, cells, expected):
    rows = pd.DataFrame({"id": ["user1", "user1", "user2", "nobody"], "time": [3, 5, 9, 1]})
    log = replace(Log.random(0).with_users(), labels=rows.assign(label=[*cells, cells[0]]))
    hopmill.run(log.write(toy, task=task), settings=WHOLE | {"ingest.unknown_endpoints": "drop"})
    assert manifest_of(hopmill.bundle())["task"] == task
    np.testing.assert_array_equal(np.load(hopmill.bundle() / "labels.npy"), expected)


def test_as_of_gives_the_bundles_of_the_files_cut_off_there(hopmill, tmp_path):
    labels = pd.DataFrame({"id": [f"user{n}" for n in range(8)], "label": np.arange(8) % 2})
    log = replace(Log.random(1, is_weighted=True), labels=labels)
    log = log.changed(lambda f: pd.concat([f[:2].assign(source="late", time=12), f]))
    cut = log.changed(lambda frame: frame[frame["time"] < 12])
    as_of = assignments({"ingest.as_of": START + pd.Timedelta(days=12)})
    usual = assignments({"partition.parts": 2})
    assert "edges at or after 2024-01-13" in said(
        hopmill, log.write(tmp_path / "all"), *usual, *as_of
    )
    said(hopmill, cut.write(tmp_path / "cut"), *usual)
    for kind in ("hops", "subgraphs"):
        every, until = (hopmill.root / name / "bundles" / kind for name in ("all", "cut"))
        assert manifest_of(every)["files"] == manifest_of(until)["files"]


@pytest.fixture
def trained(hopmill, toy):
    log = Log.random(2, ("pays", "buys", "knows")).with_users()
    hopmill.run(log.write(toy), settings=WHOLE | {"ingest.as_of": "2024-01-18"})
    return log


@pytest.mark.parametrize(
    ("given", "time"),
    [({}, 41), ({"ingest.as_of": "2024-01-10", "ingest.score_now": True}, 9)],
)
def test_like_scores_every_node_as_of_now(hopmill, trained, tmp_path, given, time):
    newer = trained if "ingest.score_now" in given else replace(trained, labels=None)
    newer = newer.changed(lambda f: pd.concat([f, f[:5].assign(time=40, amount=1e5)]))
    chosen = WHOLE | given
    hopmill.run(newer.write(tmp_path / "next"), "--like", hopmill.bundle(), settings=chosen)
    bundle = hopmill.bundle("next")
    assert sorted(rows_of(bundle)["id"]) == sorted(trained.users["id"])
    assert (rows_of(bundle)["time"] == time).all()
    assert (np.load(bundle / "labels.npy") == -1).all()
    assert manifest_of(bundle)["columns"] == manifest_of(hopmill.bundle())["columns"]
    assert_matches_the_walks(newer, bundle)


def test_like_gives_the_rows_that_are_asked_for_as_they_were(hopmill, trained, tmp_path):
    asked = replace(trained, labels=trained.labels[["id", "time"]]).write(tmp_path / "next")
    hopmill.run(asked, "--like", hopmill.bundle(), settings=WHOLE | {"ingest.as_of": "2024-01-18"})
    for name, values in swept(hopmill.bundle("next")).items():
        np.testing.assert_array_equal(values, np.load(hopmill.bundle() / name))


def test_like_refuses_an_export_that_is_not_like_it(hopmill, trained, tmp_path):
    def refusal(folder):
        return hopmill.run(folder, "--like", hopmill.bundle(), settings=WHOLE, status=2)

    numbered = trained.write(tmp_path / "numbers", written=lambda days: days)
    assert "as dates, or as numbers" in refusal(numbered)
    lacking = trained.changed(lambda frame: frame.drop(columns="stars", errors="ignore"))
    assert "lacks: 'buys.in.stars.last'" in refusal(lacking.write(tmp_path / "lacking"))


ACCOUNTS = "id,country,device,joined\n" + "".join(
    f"{id_},{country},{device},{joined}\n"
    for id_, country, device, joined in (
        ("a", "FR", "d1", "2020-03-13"),
        ("b", "FR", "d1", "2020-03-14"),
        ("c", "FR", "", ""),
    )
)
WITH_DEVICES = """
node_types: {account: {files: accounts.csv}, device: {}}
relations:
  uses: {files: accounts.csv, target: device, between: [account, device], time: joined}
labels: {files: labels.csv, time: when, node_type: account}
"""
NUMBERED = {
    "features_csv": "height\n1.5\n2.5\n3.5\n",
    "edges_csv": "source,target,when\n0,1,2020-03-14\n1,2,2020-03-15\n",
    "labels_csv": LABELS.format(*DAYS).replace("a,", "0,").replace("b,", "1,"),
}


@pytest.mark.parametrize(
    ("files", "settings", "degrees", "feature"),
    [
        ({"accounts_csv": ACCOUNTS, "description": WITH_DEVICES}, {}, 3, "account.country=FR"),
        (NUMBERED, {"ingest.encode": False}, 2, "height"),
        ({}, {"ingest.numbers_only": True, "neighbor2seq.hops": 0}, 2, "type=node"),
        ({}, {"ingest.as_of": "2019-01-01"}, 0, "edges.in.count"),
        ({"nodes_csv": "id\na\nb\n", "edges_csv": "source,target,when\n"}, {}, 0, "edges.in.age"),
    ],
)
def test_other_forms_of_a_graph_have_timed_rows(hopmill, toy, files, settings, degrees, feature):
    hopmill.run(small(toy, **files), settings=WHOLE | settings)
    names = manifest_of(hopmill.bundle())["feature_names"]
    assert feature in names
    assert "account.joined" not in names
    assert np.load(hopmill.bundle() / "degree.npy").sum() == degrees
    assert hopmill.problems() == {}
