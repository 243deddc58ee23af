"""The trainer on rows that are nodes at times, by the commands of docs/time.md."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

from tests.support.commands import Hopmill, assignments
from tests.support.planted import BRIEF, briefly
from tests.support.tables import manifest_of
from tests.test_results import browser, cells, open_report  # noqa: F401
from trainer.training.catalog import MODELS

PAGE = (Path(__file__).parents[1] / "docs" / "time.md").read_text()
START, MONTHS, CUSTOMERS = pd.Timestamp("2024-01-01"), 16, 120


def write_shop(folder, months=MONTHS):
    """Each customer orders at a steady pace, and then stops for good."""
    rng = np.random.default_rng(0)
    leaves = rng.uniform(60, 800, CUSTOMERS)
    customers, days = rng.integers(CUSTOMERS, size=8000), rng.uniform(0, 600, 8000)
    orders = pd.DataFrame({"customer": customers, "product": rng.integers(9, size=8000)})
    orders["ordered_at"] = (START + pd.to_timedelta(days, "D")).floor("min")
    orders["amount"] = rng.lognormal(3, 1, 8000).round(2)
    orders = orders[days < leaves[customers]].astype({"customer": str})
    orders["customer"] = "c" + orders.customer
    firsts = pd.date_range(START, periods=months + 2, freq="MS")
    ids = [f"c{number}" for number in range(CUSTOMERS)]
    labels = pd.MultiIndex.from_product([ids, firsts[1:-1]], names=["id", "month"]).to_frame()
    month_of = orders.ordered_at.dt.to_period("M").dt.start_time
    labels["label"] = 1 - labels.index.isin([*zip(orders.customer, month_of, strict=True)])
    folder.mkdir(parents=True, exist_ok=True)
    orders[orders.ordered_at < firsts[-1]].to_csv(folder / "orders.csv", index=False)
    labels.to_csv(folder / "labels.csv", index=False)
    (folder / "dataset.yaml").write_text(re.search(r"```yaml\n(.*?)```", PAGE, re.S)[1])
    return labels.rename(columns={"month": "time"}).reset_index(drop=True)


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """A root in which every command of the page has been run, and what they said."""
    folder = tmp_path_factory.mktemp("shop")
    hopmill, labels = Hopmill(folder / "data", is_plain=False), write_shop(folder / "exports/shop")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        said = ""
        for line in "".join(re.findall(r"```sh\n(.*?)```", PAGE, re.S)).splitlines():
            words = shlex.split(line, comments=True)
            said += hopmill.invoke(*words, *assignments(BRIEF if "fit" in words else {})).output
    return hopmill, labels, said


def test_the_page_leads_to_next_month_s_scores(shop):
    hopmill, labels, said = shop
    assert "labelled rows" in said
    assert "Warning" not in said
    assert said.count("Batches were") == 1
    assert " 0 classes" not in said
    listed = json.loads(hopmill.invoke("pipeline", "datasets", "--json").stdout)["datasets"]
    assert listed["shop"]["features"] == len(manifest_of(hopmill.bundle("shop"))["feature_names"])
    scores = pd.read_parquet(hopmill.root.parent / "scores.parquet").set_index("id")
    assert len(scores) == CUSTOMERS
    assert scores.time.nunique() == 1
    assert scores.time.iloc[0] > labels.time.max()
    assert scores.used_for.isna().all()  # The nodes are known, but not at this time.
    last = labels[labels.time == labels.time.max()].set_index("id").label
    assert metrics.roc_auc_score(last, scores.probability[last.index]) > 0.9


def test_predictions_have_times_and_the_report_the_score_over_time(shop, browser, tmp_path):  # noqa: F811
    hopmill, labels, _ = shop
    for _ in range(2):  # It knows its own file again.
        hopmill.predict(tmp_path / "out.csv", "churn", "--explain")
    assert (tmp_path / "out.csv").read_text().splitlines()[1].split(",")[1] == "2024-02-01"
    table = pd.read_csv(tmp_path / "out.csv", parse_dates=["time"])
    both = table.merge(labels, on=["id", "time"], validate="1:1")
    assert (len(both), (both.label_x == both.label_y).all()) == (len(labels), True)
    assert table.reasons.str.contains(r"^(?:orders\.out\.(?:age|count)|recency)").mean() > 0.7

    result = hopmill.trainer("evaluate", "churn")
    assert result["test"] > 0.9
    assert result["baselines"]["no_graph"]["test"] == 0.5
    open_report(hopmill, browser, result["run"])
    periods = cells(browser, "periods")
    assert len(periods) > 1
    assert sum(int(row[1]) for row in periods) == result["test_nodes"]
    for period, _, _, score, _ in periods:
        ends = period.split(" to ")
        rows = table[table.time.between(ends[0], ends[-1])]
        assert score == f"{100 * metrics.roc_auc_score(rows.label, rows.probability):.1f}"


def test_the_report_and_the_progress_call_them_rows(shop, tmp_path, monkeypatch):
    monkeypatch.setattr("hopmill.progress.LOG_INTERVAL_S", 0)
    options = ["--dataset", "shop", "--model", "sign", "--set=epochs=1", "--set=batch_size=256"]
    said = shop[0].invoke("trainer", "fit", *options).output
    assert re.search(r"epoch 1: \d+/[\d,]+ rows", said)
    said += shop[0].invoke("trainer", "tune", *options, "--trials", 1).output
    said += shop[0].invoke("trainer", "runs", "churn").output
    shop[0].invoke("trainer", "report", "churn", "--output", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "labelled rows" in page
    assert not re.findall(r"(?i).{0,30}\bnodes\b", said + page)


def test_a_later_export_is_scored_on_its_new_rows_and_its_old_ones_stay(shop, tmp_path):
    hopmill = shop[0]
    write_shop(tmp_path / "later", MONTHS + 2)
    hopmill.invoke("pipeline", "run", "--dataset", tmp_path / "later", "--like", "churn")
    hopmill.predict(tmp_path / "then.parquet", "churn")
    hopmill.predict(tmp_path / "now.parquet", "churn", "--bundle", hopmill.bundle("later"))
    then, now = (
        pd.read_parquet(tmp_path / f"{n}.parquet").set_index(["id", "time"])
        for n in ("then", "now")
    )
    np.testing.assert_allclose(now.probability[then.index], then.probability, atol=1e-5)
    pd.testing.assert_series_equal(now.used_for[then.index], then.used_for)
    result = hopmill.trainer("evaluate", "churn", "--bundle", hopmill.bundle("later"))
    assert (result["test_nodes"], result["moved"]) == (sum(now.split == "test"), [])


def test_a_now_that_is_long_after_the_log_is_warned_of(shop, tmp_path):
    options = ["--like", "churn", "--variant", "late", "--set", "ingest.score_now=true"]
    shop[0].invoke(
        "pipeline", "run", "--dataset", "shop", *options, "--set=ingest.as_of=2099-01-01"
    )
    said = shop[0].predict(
        tmp_path / "out.csv", "churn", "--bundle", shop[0].bundle("shop", "late")
    )
    assert "hardly any row has a recent edge" in said


@pytest.mark.parametrize("model", MODELS)
def test_every_hop_model_trains_on_them_and_seignn_says_why_not(shop, model):
    options, is_refused = ["fit", "--dataset", "shop", "--model", model], model == "seignn"
    result = shop[0].trainer(*options, settings=briefly(model, 2), status=2 * is_refused)
    if is_refused:
        assert "only the edges before its own time" in result
    else:
        assert result["test"] > 0.6
