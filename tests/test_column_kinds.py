"""Categories, text, dates, missing values, sparse matrices and numbers to predict."""

import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

from hopmill.errors import InputError
from pipeline.sources.tables.dates import as_days
from pipeline.sources.tables.words import fit_vocabulary, words_in
from tests.support.bank import AS_GIVEN, features_of
from tests.support.tables import Tables, assert_inspection_gives_the_same, by_id, manifest_of

NODES = 240


@pytest.fixture
def frame():
    split = np.resize(["train", "train", "valid", "test"], NODES)
    ids = [f"n{node:03}" for node in range(NODES)]
    labels = np.random.default_rng(1).integers(2, size=NODES)
    return pd.DataFrame({"id": ids, "label": labels, "split": split})


@pytest.fixture
def features(hopmill, toy):
    def run(frame, keys="", suffix="csv", settings=None):
        ring = pd.DataFrame({"source": frame.id, "target": np.roll(frame.id, 1)})
        Tables(frame, ring).write(toy, suffix)
        (toy / "dataset.yaml").write_text(keys)
        run.report = hopmill.run(toy, settings=settings)["stages"]["ingest"]
        return features_of(hopmill.bundle())

    return run


def test_categories_are_pandas_dummies_and_names_are_left_out(frame, features, hopmill, toy):
    rng = np.random.default_rng(0)
    frame["level"] = rng.choice(["high", "none", "NA", ""], NODES)
    frame["postcode"] = pd.Series(rng.choice([1001, 75002], NODES)).mask(frame.index % 7 == 0)
    frame["name"] = [f"Person {node}" for node in range(NODES)]
    frame.loc[frame.split == "test", "level"] = "unseen"
    found = features(frame, "nodes: {categorical: postcode}")
    level = frame.level.replace({"": "(missing)", "unseen": "(other)"})
    postcode = frame.postcode.astype("Int64").astype("string").fillna("(missing)")
    expected = pd.get_dummies(pd.DataFrame({"level": level, "postcode": postcode}), prefix_sep="=")
    expected["postcode=(other)"] = False
    assert sorted(found) == sorted(expected)
    np.testing.assert_array_equal(found[expected.columns], expected)
    assert "'name'" in features.report["reading"]["left out"]
    assert_inspection_gives_the_same(hopmill, toy)


def test_many_categories_share_a_bounded_number_of_features(frame, features):
    frame["shop"] = np.where(frame.index % 3, frame.id, "big")
    found = features(frame, "nodes: {categorical: shop}", settings={"ingest.category_features": 16})
    assert [*found] == ["shop=big", *(f"shop=(other {place})" for place in range(1, 5))]
    assert (found.sum(axis=1) == 1).all()
    assert (found.sum() > 10).all()


@pytest.mark.parametrize("suffix", ["csv", "csv.gz", "parquet"])
def test_text_and_tags_give_a_feature_for_each_word(suffix, frame, features):
    rng = np.random.default_rng(0)
    tags = [rng.choice(["Drama", "War", "Éclair"], rng.integers(3)).tolist() for _ in range(NODES)]
    frame["tags"] = ["|".join(each) for each in tags] if suffix == "csv" else tags
    frame["bio"] = [f'Likes: "{", ".join(each).upper()}"…\n{len(each)}' for each in tags]
    found = features(frame, "nodes: {text: bio}", suffix)
    for word in ("Drama", "War", "Éclair"):
        for column in ("tags", "bio"):
            assert [*found[f"{column}:{word.lower()}"]] == [word in each for each in tags]
    assert (found["bio:likes"] == 1).all()
    assert not found["bio:(other)"].any()


def test_words_in_a_table_of_their_own_follow_their_ids(frame, features, toy):
    colours = np.resize(["red", "blue", "green"], NODES)
    toy.mkdir()
    apart = pd.DataFrame({"id": frame.id, "colour": colours}).sample(frac=1, random_state=0)
    apart[apart.id != "n000"].to_csv(toy / "features.csv", index=False)
    assert [*features(frame)["colour=red"]] == [False, *(colours[1:] == "red")]


@settings(max_examples=60)
@given(st.lists(st.text("aB1 .-|'\n\té東", max_size=12), max_size=8))
def test_text_is_cut_as_a_regular_expression_cuts_it(texts):
    found = [
        pair
        for rows, words in words_in(pa.array(texts, pa.string()), "text")
        for pair in zip(rows.tolist(), words.to_pylist(), strict=True)
    ]
    words = (re.findall("東|[ab1é]+", text.lower()) for text in texts)
    assert found == [(row, word) for row, each in enumerate(words) for word in each]


def test_a_vocabulary_keeps_the_words_that_tell_cells_apart():
    cells = [f"the w{row % 5} w{row % 5} once{row}" for row in range(100)]
    vocabulary = fit_vocabulary("bio", "text", pa.array(cells), most_features=6)
    assert (vocabulary.words, vocabulary.shared) == ([f"w{word}" for word in range(5)], 1)


FORMATS = {
    "%Y-%m-%dT%H:%M:%S": None,
    "%Y-%m-%d %H:%M:%S.%f%z": None,
    "%Y/%m/%d %H:%M:%S UTC": None,
    "%d.%m.%Y %H:%M:%S": True,
    "%m/%d/%Y %I:%M:%S %p": False,
    "%d-%b-%y %H:%M:%S": None,
    "%B %-d, %Y %H:%M:%S": None,
    "%-m/%-d/%y %-H:%M:%S": False,
}


@settings(max_examples=80)
@given(st.lists(st.integers(0, 2 * 10**9), min_size=1, max_size=5), st.sampled_from([*FORMATS]))
def test_dates_are_days_since_1970(seconds, form):
    stamps = pd.to_datetime(seconds, unit="s", utc=True)
    stamps = stamps.tz_convert("-03:30") if "%z" in form else stamps
    days = as_days(pa.array([*stamps.strftime(form), "", "NULL"]), FORMATS[form], str)
    np.testing.assert_allclose(days, [*np.divide(seconds, 86400), np.nan, np.nan], atol=1e-9)


@pytest.mark.parametrize("cell", ["7/14/45", "14-Jul-45"])
def test_a_short_year_that_could_be_of_either_century_is_refused(cell):
    assert [*as_days(pa.array(["1970-02", "19700103", "1/4/70"]), False, str)] == [31, 2, 3]
    with pytest.raises(InputError, match="with all of its year"):
        as_days(pa.array([cell]), False, str)


def test_a_third_answer_in_the_next_export_is_a_gap(frame, features, hopmill, toy):
    frame["vip"] = np.resize(["Y", "N", "N", "N", ""], NODES)
    before = features(frame)
    frame.vip = frame.vip.replace("", "Pending")
    frame.assign(plan=np.resize(["a", "b"], NODES)).to_csv(toy / "nodes.csv", index=False)
    report = hopmill.run(toy, "--name", "later", "--like", hopmill.bundle())
    pd.testing.assert_frame_equal(features_of(hopmill.bundle("later")), before)
    assert "'plan'" in report["stages"]["ingest"]["reading"]["left out"]


def test_a_date_that_could_be_read_two_ways_is_refused(frame, features, hopmill, toy):
    frame["born"] = np.resize(["03/04/2020", "05/04/2020"], NODES)
    found = features(frame, "nodes: {day_first: true}", settings=AS_GIVEN)
    assert [*found.born[:2]] == [18355, 18357]
    (toy / "dataset.yaml").write_text("")
    assert "`nodes: {day_first: true}`" in hopmill.run(toy, status=2)
    frame.loc[9, "born"] = "31/02/2020"
    frame.to_csv(toy / "nodes.csv", index=False)
    assert "line 11, column 'born': '31/02/2020' cannot be read" in hopmill.run(toy, status=2)


def test_gaps_are_filled_and_columns_with_the_same_gaps_share_a_flag(frame, features):
    values = np.random.default_rng(0).normal(size=(NODES, 4))
    values[::5, :2] = values[::7, 2] = values[3, 3] = np.nan  # The last is of a test node.
    frame[["a", "b", "c", "d"]] = values
    frame["vip"] = np.resize(["yes", "no", ""], NODES)
    found, given_values = features(frame), frame[["a", "b", "c", "d"]]
    assert [*found][5:] == ["a=(missing)", "c=(missing)", "vip=(missing)"]
    filled = given_values.fillna(given_values[frame.split == "train"].mean())
    np.testing.assert_allclose(found[filled.columns], filled, atol=1e-6)
    np.testing.assert_array_equal(
        found[["a=(missing)", "c=(missing)"]], np.isnan(values[:, [0, 2]])
    )


@pytest.mark.parametrize("form", ["csr", "csc", "coo"])
def test_sparse_features_are_their_dense_rows(form, frame, features, toy):
    matrix = sparse.random_array((NODES, 40), density=0.1, format=form, rng=0, dtype="float32")
    toy.mkdir()
    sparse.save_npz(toy / "features.npz", matrix, compressed=form != "csc")
    np.testing.assert_array_equal(features(frame, settings=AS_GIVEN), matrix.toarray())


def test_a_column_that_tells_the_label_is_named(frame, features):
    rng = np.random.default_rng(0)
    frame["reason"] = np.where(frame.label, rng.choice(["theft", "scam"], NODES), "")
    frame["refund"] = frame.label * rng.uniform(1, 9, NODES)
    frame["hint"] = frame.label + rng.normal(size=NODES) / 2
    frame["row"] = 1
    features(frame.sort_values("label"))
    assert [*features.report["giveaways"]] == ["reason", "refund"]


def test_a_number_to_predict_is_kept_exactly(frame, features, hopmill, toy):
    exact = 1e9 + np.random.default_rng(0).random(NODES)
    frame["label"] = pd.Series(exact, dtype=object).mask(frame.index == 4, "unknown")
    frame.loc[[1, 2], "label"] = [None, -999.0]
    frame["twice"] = 2 * exact
    features(frame, "task: regression\nunlabelled: [unknown, -999]")
    exact[[1, 2, 4]] = np.nan
    np.testing.assert_array_equal(by_id(hopmill.bundle(), "labels")[0], exact)
    assert manifest_of(hopmill.bundle())["task"] == "regression"
    assert [*features.report["giveaways"]] == ["twice"]

    (toy / "dataset.yaml").write_text("task: regression")
    assert "line 6, column 'label': 'unknown' is not" in hopmill.run(toy, status=2)
    (toy / "dataset.yaml").write_text("unlabelled: [unknown]")
    assert "`task: regression`" in hopmill.run(toy, status=2)
