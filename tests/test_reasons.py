"""Reasons, calibrated probabilities, and the report's figures for someone who acts on them."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import special, stats
from sklearn import calibration, linear_model, metrics

from hopmill.bundle import Bundle
from hopmill.wording import class_in_prose
from tests.support.commands import Hopmill
from tests.support.planted import LABELS, NO_LABEL_HOPS, planted, prepare, trained
from tests.test_results import browser, cells, open_report  # noqa: F401
from tests.test_trainer import predictions
from trainer.results.quality import interval_offsets, quality
from trainer.tasks import task_of
from trainer.tasks.blending import fit_blend


@pytest.fixture(scope="module", params=LABELS)
def caused(request, tmp_path_factory):
    task, folder = request.param, tmp_path_factory.mktemp("caused")
    options = [] if task == "binary" else ["--set=neighbor2seq.label_hops=1"]
    return *trained(folder, planted(task), *options, task=task), task


@pytest.fixture(scope="module")
def binary(tmp_path_factory):
    hopmill = Hopmill((folder := tmp_path_factory.mktemp("binary")) / "root")
    prepare(hopmill, folder / "toy", planted(nodes=3000), NO_LABEL_HOPS)
    return hopmill, task_of(Bundle(hopmill.bundle()).manifest)


def parsed(reasons):
    return [re.fullmatch(r"(.*) \(([-+][\d.]+)\)", each).groups() for each in reasons.split("; ")]


def test_the_reasons_and_the_report_name_the_column_and_the_hop(caused, browser, tmp_path):  # noqa: F811
    hopmill, result, task = caused
    table = predictions(hopmill, tmp_path / "out.parquet", "--explain")
    first = table.reasons.map(lambda reasons: parsed(reasons)[0])
    is_named = first.str[0].str.contains("neighbours' mean rejected_rate is ")
    assert is_named.mean() > 0.6  # Where it is near its mean, it moves a score little.
    if task in ("binary", "regression"):
        is_raised, is_high = first.str[1].astype(float) > 0, first.str[0].str.endswith("high")
        assert (is_raised == is_high)[is_named].mean() > 0.9
    if task == "regression":  # In the label's own units.
        totals = table.reasons.map(lambda line: sum(float(size) for _, size in parsed(line)))
        assert metrics.r2_score(table.prediction - 1000, totals) > 0.8
    assert table.reasons.str.startswith("for ").all() == (task == "multilabel")

    open_report(hopmill, browser, result["run"])
    assert cells(browser, "columns")[0][:2] == ["rejected_rate", "neighbours (hop 1)"]
    rows = cells(browser, "baselines")
    assert [row[0] for row in rows] == ["This model", "With no graph", "A constant prediction"]
    shown = float(rows[1][1]) / (1 if task == "regression" else 100)
    assert shown == pytest.approx(result["baselines"]["no_graph"]["test"], abs=1e-3)
    assert "The graph helps" in browser.find_element("id", "verdict").text
    test = table[table.split == "test"]
    if task == "binary":
        top = test.nlargest(50, "probability").label == "fraud"
        expected = [f"{100 * x:.1f}" for x in (top.mean(), top.sum() / sum(test.label == "fraud"))]
        assert ["50", *expected] in [row[:3] for row in cells(browser, "top")]
    if task == "regression":
        within = float(cells(browser, "errors")[0][1].removeprefix("± "))
        assert within == pytest.approx(abs(test.prediction - test.label).median(), rel=0.01)
        assert "no probabilities" in hopmill.predict(
            tmp_path / "x.csv", "--probabilities", status=2
        )
    else:
        assert len(cells(browser, "calibration")) == 10
        assert browser.find_elements("css selector", "#precision-recall polyline")


def test_a_class_is_called_one_only_where_its_name_would_be_unclear():
    said = [*map(class_in_prose, [1, "-1", "B", "Yes", "fraud", "ok"])]
    assert said == ["class 1", "class -1", "class B", "class Yes", "fraud", "ok"]


def test_a_linear_model_s_reasons_add_up_to_its_log_odds(hopmill, toy, tmp_path):
    tables = planted(nodes=240)
    tables.nodes = tables.nodes.rename(columns={"age": "=cmd()"}).drop(columns=["spend"])
    tables.nodes["label"] = np.where(tables.nodes["=cmd()"] + tables.nodes.rejected_rate > 0, 1, 0)
    prepare(hopmill, toy, tables, "--set=ingest.edge_counts=false", "--set=neighbor2seq.hops=0")
    hopmill.trainer("fit", "--model", "sgc", settings={"epochs": 10})
    table = predictions(hopmill, tmp_path / "out.csv", "--explain")
    both = table[table.reasons.str.contains(";")]
    totals = both.reasons.map(lambda line: sum(float(size) for _, size in parsed(line)))
    log_odds = special.logit(table.probability)
    np.testing.assert_allclose(
        totals, (log_odds - log_odds[table.split == "train"].mean())[both.index], atol=0.15
    )
    assert set(table.reasons.str[:2]) == {"'=", "re"}  # A spreadsheet must not run it.


def test_reasons_are_true_of_their_row_whatever_else_the_export_holds(tmp_path):
    tables, rng = planted(nodes=600), np.random.default_rng(0)
    nodes = tables.nodes
    nodes["country"] = rng.choice(["FR", "DE"], 600)
    nodes["age"] = nodes.age.mask(rng.random(600) < 0.2)
    risk = 2 * (nodes.country == "FR") + 2 * nodes.age.fillna(2) + nodes.spend
    nodes["label"] = np.where(risk > 2, "fraud", "ok")
    alone = nodes.id[:100]
    tables.edges = tables.edges[~tables.edges.isin(set(alone)).any(axis=1)]
    hopmill, _ = trained(tmp_path, tables, NO_LABEL_HOPS)
    then = predictions(hopmill, tmp_path / "out.csv", "--explain").reasons
    assert not then[alone].str.contains("neighbours|hops").any()
    is_missing = nodes.set_index("id").age.isna()
    assert not then[is_missing].str.contains("(?:^|; )age is|not age=").any()
    assert then[is_missing].str.startswith("age=(missing) (+").mean() > 0.8

    nodes.loc[100:, ["country", "spend"]] = "FR", 3.0
    bundle = prepare(hopmill, tmp_path / "later", tables, "--like", "run")
    now = predictions(hopmill, tmp_path / "out.csv", "--explain", "--bundle", bundle).reasons
    assert now[alone].equals(then[alone])
    assert not now.drop(alone).str.contains("not country=FR|spend is low").any()
    assert now.drop(alone).str.contains(r"spend is high \(\+").mean() > 0.8


def test_probabilities_are_calibrated_and_the_predictions_stay(binary, tmp_path):
    hopmill, settings = binary[0], {"epochs": 3, "class_weights": "balanced", "metric": "f1"}
    result = hopmill.trainer("fit", "--model", "sgc", settings=settings)
    history = json.loads(Path(result["run"], "seed-0", "history.json").read_text())
    assert result["valid"] == max(epoch["valid"] for epoch in history)
    assert result["valid_loss"] < 0.7 * min(epoch["valid_loss"] for epoch in history)
    table = predictions(hopmill, tmp_path / "out.csv").query("split == 'test'")
    assert ((table.probability > result["threshold"]) == (table.prediction == "fraud")).all()
    true, said = calibration.calibration_curve(
        table.label == "fraud", table.probability, n_bins=5, strategy="quantile"
    )
    np.testing.assert_allclose(true, said, atol=0.06)


def margins_as_outputs(margins):
    return torch.tensor(np.stack([0 * margins, margins], axis=-1), dtype=torch.float32)


def test_the_optimisers_step_as_torch_s_own_do_and_never_import_its_compiler():
    script = """
import sys, torch
from trainer.tasks.eager import eager

def fitted(kind):
    weights = torch.arange(3.0, requires_grad=True)
    optimizer = kind([weights], lr=0.1)

    def objective():
        optimizer.zero_grad()
        with torch.enable_grad():
            (loss := weights.cosh().sum()).backward()
        return loss

    for _ in range(2):
        optimizer.step(objective)
        optimizer.load_state_dict(optimizer.state_dict())
    return weights.tolist()

kinds = torch.optim.LBFGS, torch.optim.AdamW
found = [fitted(eager(kind)) for kind in kinds]
assert "torch._dynamo" not in sys.modules
assert found == [*map(fitted, kinds)]
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_with_many_labels_a_blend_is_a_logistic_regression(binary):
    rng = np.random.default_rng(0)
    margins = rng.standard_normal((3, 20_000))
    labels = rng.random(20_000) < special.expit(2 * margins[0] + margins[1] / 2 - margins[2] - 1)
    blend = fit_blend(binary[1], margins_as_outputs(margins), torch.tensor(labels).long(), 1)
    oracle = linear_model.LogisticRegression(C=1e6).fit(margins[:2].T, labels)
    # No weight is negative.
    np.testing.assert_allclose(blend.weights, [*oracle.coef_[0], 0], atol=0.03)
    np.testing.assert_allclose(blend.offsets, [0, *oracle.intercept_], atol=0.03)


@pytest.mark.parametrize("nodes", [400, 60_000])
def test_the_interval_is_the_binomial_one_for_accuracy(binary, true_interval, nodes):
    labels = torch.arange(nodes) % 2
    margins = np.where(np.arange(nodes) < 0.8 * nodes, 1.0, -1.0) * (2 * labels.numpy() - 1)
    found = interval_offsets(binary[1], "accuracy", 0.0, margins_as_outputs(margins), labels, nodes)
    expected = np.array(stats.binom.interval(0.95, nodes, 0.8)) / nodes - 0.8
    np.testing.assert_allclose(found, expected, rtol=0.25)


def test_the_curve_is_scikit_learn_s_and_tied_rows_count_alike(binary):
    rng = np.random.default_rng(0)
    margins = rng.standard_normal(500).astype(np.float32)
    labels = torch.tensor(rng.random(500) < special.expit(margins)).long()
    precision, recall, _ = metrics.precision_recall_curve(labels, margins)
    for point in quality(binary[1], margins_as_outputs(margins), labels)["curve"]:
        assert np.hypot(precision - point["precision"], recall - point["recall"]).min() < 1e-9
    tied = quality(binary[1], margins_as_outputs(0 * margins), labels.sort().values)["top"]
    np.testing.assert_allclose([each["precision"] for each in tied], labels.double().mean())
