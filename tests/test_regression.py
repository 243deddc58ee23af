"""Labels that are numbers: against scikit-learn and dense algebra."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import metrics
from torch import nn

from hopmill.bundle import Bundle
from pipeline.stages.neighbor2seq import labels as label_hops
from tests.support.commands import BOTH_BUNDLES, Hopmill
from tests.support.graphs import random_graph
from tests.support.oracle import adjacency, transition
from tests.support.tables import Tables, ids_of
from tests.test_trainer import predictions
from trainer.api import HopDataset, fit
from trainer.data.label_units import LabelUnits
from trainer.tasks import task_of
from trainer.training.catalog import MODELS
from trainer.training.learner import History

ONE_BLOCK = {"store.chunk_bytes": "1MB", "neighbor2seq.hops": 1}
OFFSET = 1e12  # Where float32's steps are 65,536.
GRAPH = random_graph(0, nodes=300, edges=500, features=3, targets=290)
TRAIN, VALID, TEST = GRAPH.splits.values()
SIGNAL = GRAPH.features @ np.array([2.0, -1.0, 0.0])
LABELS = OFFSET + SIGNAL
LABELS[[TRAIN[0], TEST[0]]] = np.nan
ORACLES = {
    "r2": metrics.r2_score,
    "mae": metrics.mean_absolute_error,
    "rmse": metrics.root_mean_squared_error,
}


def export(folder, labels, description="task: regression\n"):
    """Its nodes are in the graph's order."""
    tables = Tables.of(GRAPH)
    tables.nodes = tables.nodes.set_index("id").loc[ids_of(GRAPH)].reset_index()
    tables.nodes = tables.nodes.assign(label=labels).dropna(axis=1, how="all")
    tables.write(folder, "parquet")
    files = "nodes: {files: nodes.parquet}\nedges: {files: edges.parquet}\n"
    (folder / "dataset.yaml").write_text(files + description)
    return folder


@pytest.fixture(scope="module")
def numbers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("numbers")
    hopmill = Hopmill(folder / "root")
    chosen = ONE_BLOCK | {"neighbor2seq.label_hops": 1}
    hopmill.run(export(folder / "toy", LABELS), *BOTH_BUNDLES, settings=chosen)
    return hopmill


def quick_fit(hopmill, *options, status=0, **settings):
    arguments = "fit", "--dataset", "toy", "--model", "sgc", *options
    return hopmill.trainer(*arguments, settings={"epochs": 2} | settings, status=status)


@pytest.mark.parametrize("model", MODELS)
def test_every_model_learns_labels_with_a_huge_offset(numbers, tmp_path, model):
    chosen = {"epochs": 15, "learning_rate": 0.03, "averaging": 0, "batch_size": 32}
    chosen |= {} if model == "sgc" else {"hidden": 16, "dropout": 0}
    chosen |= {"hops": 0} if model == "sgc" else {}
    result = numbers.trainer("fit", "--dataset", "toy", "--model", model, settings=chosen)
    assert (result["metric"], result["test_nodes"]) == ("r2", len(TEST) - 1)
    assert result["test"] > 0.7

    table = predictions(numbers, tmp_path / "out.parquet").loc[ids_of(GRAPH)]
    assert list(table) == ["prediction", "split", "label", "used_for"]
    np.testing.assert_array_equal(table.label, LABELS)
    test = table.iloc[TEST[1:]][["label", "prediction"]] - OFFSET
    for name, oracle in ORACLES.items():
        found = result["test" if name == "r2" else f"test_{name}"]
        assert found == pytest.approx(oracle(test.label, test.prediction), rel=1e-3)


@pytest.mark.parametrize("scale", [1e-200, 1.0, 1e200])
def test_scores_are_right_at_any_scale(scale):
    rng, units = np.random.default_rng(0), LabelUnits()
    labels, outputs = rng.lognormal(0, 2, 500), torch.tensor(rng.normal(size=(500, 1))).float()
    units.fit(scale * labels)
    inputs = SimpleNamespace(label_units=units, settings=SimpleNamespace(metric="r2"))
    task = task_of(SimpleNamespace(task="regression", classes=[])).for_model(inputs)
    scorer = task.scorer("r2", None)
    for batch in zip(outputs.split(77), torch.tensor(scale * labels).split(77), strict=True):
        scorer.add(*batch)
    found = scorer.scores().by_metric
    predicted = task.prediction_columns(outputs, 0)["prediction"] / scale
    for name, oracle in ORACLES.items():
        unit = 1 if name == "r2" else scale
        assert found[name] / unit == pytest.approx(oracle(labels, predicted))
    assert 0 < found["loss"] < 10


@pytest.mark.parametrize(
    "labels", [SIGNAL, np.arange(1000.0) < 3], ids=["normal", "nearly all zeros"]
)
def test_labels_that_are_not_wild_are_standardised_exactly(labels):
    (units := LabelUnits()).fit(labels.astype(float))
    assert (units.mean, units.deviation) == pytest.approx((labels.mean(), labels.std()))


def test_one_wild_training_label_does_not_spoil_the_model(hopmill, toy):
    labels = SIGNAL.copy()
    labels[TRAIN[1]] = 1e30
    hopmill.run(export(toy, labels), settings=ONE_BLOCK | {"neighbor2seq.label_hops": 1})
    assert quick_fit(hopmill, epochs=60, hops=0, label_hops=1, learning_rate=0.05)["test"] > 0.8


def test_a_lower_error_is_a_better_one(numbers, tmp_path):
    history = History(metric="mae")
    assert [history.add({"valid": v, "valid_loss": 0}) for v in (2.0, 1.0, 3.0, 0.5)] == [
        1,
        1,
        0,
        1,
    ]
    assert history.epochs_left(most=100, patience=5) == 5  # An error of 1 is not a perfect score.

    chosen = {"metric": "mae", "averaging": 0}
    result = quick_fit(numbers, "--seeds", 3, learning_rate=0.1, **chosen)
    best = min(result["seeds"], key=lambda seed: seed["valid"])
    assert f"Using seed {best['seed']}," in numbers.predict(tmp_path / "out.csv")
    table = pd.read_csv(tmp_path / "out.csv").query("split == 'valid'")
    assert (table.prediction - table.label).abs().mean() == pytest.approx(best["valid"], rel=1e-3)

    worse = quick_fit(numbers, learning_rate=1e-6, **chosen)
    listed = numbers.trainer("runs", worse["run"], result["run"])["runs"]
    assert [row["valid"] for row in listed] == [result["valid"], worse["valid"]]
    assert result["valid"] < worse["valid"]

    search = numbers.trainer(
        "tune", "--dataset", "toy", "--model", "sgc", "--trials", 3, settings=chosen | {"epochs": 2}
    )
    trials = json.loads(Path(search["config"]).with_name("trials.json").read_text())["trials"]
    assert search["valid"] == min(trial["valid"] for trial in trials)


@pytest.mark.parametrize(("metric", "form"), [("r2", ".4f"), ("rmse", ",.6g")])
def test_scores_are_not_shown_as_percentages(numbers, metric, form):
    result = quick_fit(numbers, metric=metric)
    score = format(result["test"], form)
    text = numbers.invoke("trainer", "evaluate", "--by-degree").stdout
    assert f"test {metric}: {score} on" in text
    assert f"mae {result['test_mae']:.6g}" in text
    numbers.invoke("trainer", "report")
    page = Path(result["run"], "report.html").read_text()
    assert f'<dd id="test">{score}</dd>' in page
    assert ("By prediction" in page, "percent" in page, "Confusion" in page) == (True, False, False)


@pytest.mark.parametrize(
    "given", [{"class_weights": "sqrt"}, {"threshold": 0.5}, {"self_training": 1}, {"metric": "f1"}]
)
def test_settings_for_classes_are_refused(numbers, given):
    assert next(iter(given)) in quick_fit(numbers, status=2, **given)


def test_another_export_may_lack_labels_but_not_have_classes(numbers, tmp_path):
    run = quick_fit(numbers)["run"]
    expected = predictions(numbers, tmp_path / "own.csv")
    numbers.run(
        export(tmp_path / "bare", np.nan, ""),
        "--like",
        run,
        settings=ONE_BLOCK | {"neighbor2seq.label_hops": 0},
    )
    found = predictions(numbers, tmp_path / "bare.csv", run, "--bundle", numbers.bundle("bare"))
    pd.testing.assert_series_equal(found.prediction, expected.prediction, rtol=0, atol=1e-3)
    pd.testing.assert_series_equal(found.label, expected.label.where(expected.split == "train"))

    numbers.run(
        export(tmp_path / "classes", GRAPH.labels[:, 0].astype(int), ""), settings=ONE_BLOCK
    )
    refusal = numbers.trainer("evaluate", run, "--bundle", numbers.bundle("classes"), status=2)
    assert "its labels are classes, and the model predicts a number" in refusal
    numbers.trainer("fit", "--dataset", "classes", "--model", "sgc", settings={"epochs": 1})
    refusal = numbers.predict(tmp_path / "no.csv", "--bundle", numbers.bundle(), status=2)
    assert "its labels are numbers, and the model predicts classes" in refusal


def test_python_gives_labels_standardised_by_the_training_rows(numbers):
    dataset = HopDataset(numbers.bundle(), "test", inputs="raw", hops=0)
    ((hops, labels),) = dataset.batches(1000)
    exact, known = LABELS - OFFSET, TRAIN[1:]
    expected = (exact[dataset.nodes] - exact[known].mean()) / exact[known].std()
    np.testing.assert_allclose(labels, expected[:, None], atol=1e-4)

    torch.manual_seed(0)
    module = nn.Sequential(nn.Flatten(), nn.Linear(3, dataset.num_outputs))
    result = fit(module, numbers.bundle(), inputs="raw", hops=0, epochs=2)
    predicted = dataset.in_label_units(module(hops).detach())[:, 0] - OFFSET
    assert result["test"] == pytest.approx(metrics.r2_score(exact[dataset.nodes], predicted), 1e-3)


@pytest.mark.parametrize(
    ("operator", "dtype", "inductive"), [("walk", "float16", False), ("symmetric", "float32", True)]
)
def test_label_hops_are_means_of_the_other_folds_labels(hopmill, toy, operator, dtype, inductive):
    chosen = {"operator": operator, "dtype": dtype, "label_hops": 2, "label_folds": 2, "hops": 0}
    chosen = {f"neighbor2seq.{key}": value for key, value in chosen.items()}
    hopmill.run(export(toy, LABELS), settings=chosen | {"inductive": inductive})
    assert hopmill.problems() == {}
    dataset = HopDataset(hopmill.bundle(), "all", label_hops=2)
    ((_, found, _),) = dataset.batches(1000)
    folds, is_train = Bundle(hopmill.bundle()).array("label_fold"), GRAPH.split_codes == 1
    fold_of = folds[np.argsort(dataset.nodes)]
    for fold in (-1, 0, 1):
        matrix = adjacency(GRAPH, "undirected")
        if inductive and fold >= 0:
            matrix = (matrix * is_train * is_train[:, None]).tocsr()
        step = transition(matrix, operator, self_loops=True).toarray()
        known = is_train & (fold_of != fold) & ~np.isnan(LABELS)
        for hop in (1, 2):
            walks = np.linalg.matrix_power(step, hop)[dataset.nodes[folds == fold]][:, known]
            means, flags, _ = found[folds == fold, hop - 1].T
            np.testing.assert_array_equal(flags, is_far := ~walks.any(axis=1))
            assert not means[is_far].any()
            exact = walks[~is_far] @ (LABELS[known] - OFFSET) / walks[~is_far].sum(axis=1)
            np.testing.assert_allclose(
                dataset.in_label_units(means[~is_far]) - OFFSET, exact, atol=0.01
            )


def test_no_bit_of_a_row_depends_on_its_own_label_or_a_held_out_one(hopmill, toy, monkeypatch):
    monkeypatch.setattr(label_hops, "SCALE_SAMPLE_SIZE", 40)

    def stored(labels, chosen):
        chosen = chosen | {"neighbor2seq.label_hops": 2, "neighbor2seq.label_folds": 2}
        hopmill.run(export(toy, labels), settings=chosen)
        bundle = Bundle(hopmill.bundle())
        names = "label_hop_1", "label_hop_2", "label_scale"
        return np.hstack([*map(bundle.array, names)]), np.array(bundle.array("label_fold"))

    before, folds = stored(LABELS, {"neighbor2seq.hops": 1})
    after, _ = stored(np.where(folds == 1, LABELS, -3 * LABELS), ONE_BLOCK)
    np.testing.assert_array_equal(after[folds == 0], before[folds == 0])
    assert (after[folds == 1] != before[folds == 1]).any(axis=1).all()
    after, _ = stored(np.where(folds >= 0, LABELS, -3 * LABELS), ONE_BLOCK)
    np.testing.assert_array_equal(after, before)
