"""Scores, thresholds and class weights, against scikit-learn."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics
from sklearn.utils.class_weight import compute_class_weight

from hopmill.bundle import Bundle, Split
from tests.support.graphs import random_graph
from tests.test_trainer import predictions
from trainer.tasks import task_of


def scored(task, logits, labels, threshold=0.0, metric=None):
    task = task_of(SimpleNamespace(task=task, classes=range(logits.shape[1])))
    scorer = task.scorer(metric or task.metrics[0], threshold)
    for batch in zip(*(torch.tensor(x).split(33) for x in (logits, labels)), strict=True):
        scorer.add(*batch)
    return scorer.scores()


@st.composite
def outputs(draw):
    rng, rows = np.random.default_rng(draw(st.integers(0, 999))), draw(st.integers(2, 200))
    levels = draw(st.sampled_from([1, 3, 30]))
    logits = (rng.integers(levels, size=(rows, 4)) - levels // 2).astype(np.float32) / 4  # Ties.
    labels = (rng.random((rows, 4)) < draw(st.sampled_from([0.1, 0.5]))).astype(np.int8)
    labels[:2] = [[0], [1]]
    return logits, labels


@settings(max_examples=40)
@given(outputs(), st.sampled_from([0.0, -0.25, 0.6]))
def test_scores_match(output, threshold):
    logits, labels = output
    binary = scored("binary", logits[:, :2], labels[:, 0], threshold)
    margins = logits[:, 1] - logits[:, 0]
    ranked, decided = (labels[:, 0], margins), (labels[:, 0], margins > threshold)
    assert binary.by_metric == pytest.approx(
        {
            "roc_auc": metrics.roc_auc_score(*ranked),
            "average_precision": metrics.average_precision_score(*ranked),
            "accuracy": metrics.accuracy_score(*decided),
            "f1": metrics.f1_score(*decided),
            "precision": metrics.precision_score(*decided, zero_division=0),
            "recall": metrics.recall_score(*decided),
            "loss": metrics.log_loss(labels[:, 0], 1 / (1 + np.exp(-margins.astype(float)))),
        },
        rel=1e-5,
    )
    several = scored("multilabel", logits, labels, threshold).by_metric
    for average in ("micro", "macro"):
        expected = metrics.f1_score(labels, logits > threshold, average=average)
        assert several[f"{average}_f1"] == pytest.approx(expected)

    classes = labels[:, 0] + labels[:, 1].astype(int)
    multiclass, chosen = scored("multiclass", logits, classes), (classes, logits.argmax(axis=1))
    assert multiclass.by_metric["accuracy"] == pytest.approx(metrics.accuracy_score(*chosen))
    assert multiclass.by_metric["macro_f1"] == pytest.approx(
        metrics.f1_score(*chosen, average="macro")
    )
    for scores, pair in ((multiclass, chosen), (binary, decided)):
        matrix = metrics.confusion_matrix(*pair, labels=range(4))
        assert scores.confusion == [(*cell, matrix[*cell]) for cell in np.argwhere(matrix)]


@settings(max_examples=15)
@given(outputs())
def test_no_threshold_scores_better_than_the_one_chosen(output):
    logits, labels = output
    for task, metric, own, oracle in [
        ("binary", "roc_auc", "f1", metrics.f1_score),
        ("binary", "accuracy", "accuracy", metrics.accuracy_score),
        ("multilabel", "micro_f1", "micro_f1", lambda *x: metrics.f1_score(*x, average="micro")),
    ]:
        inputs = (logits[:, :2], labels[:, 0]) if task == "binary" else (logits, labels)
        margins = logits[:, 1] - logits[:, 0] if task == "binary" else logits
        scores = scored(task, *inputs, threshold=None, metric=metric)
        best = max(oracle(inputs[1], margins > t) for t in (-15, *np.unique(margins)))
        assert scores.by_metric[own] == pytest.approx(best)
        assert oracle(inputs[1], margins > scores.threshold) == pytest.approx(best)


@pytest.fixture
def rare(hopmill, tmp_path):
    """One node in twenty is positive, and even the likeliest are seldom more likely than not."""
    graph = random_graph(0, nodes=3000, edges=10, features=2, targets=3000)
    noise = np.random.default_rng(1).standard_normal((3000, 1))
    graph.labels = (graph.features[:, :1] + 1.5 * noise > 3).astype(float)
    chosen = {"neighbor2seq.hops": 0, "store.chunk_bytes": "1MB"}
    hopmill.run(graph.write_binary(tmp_path / "toy"), settings=chosen)
    return graph


def test_a_rare_class_is_found_by_the_threshold_or_by_weights(hopmill, rare, tmp_path):
    def fit(**chosen):
        quick = {"epochs": 30, "averaging": 0.5, "learning_rate": 0.05}
        return hopmill.trainer("fit", "--model", "sgc", settings=quick | chosen)

    assert fit(threshold=0.5)["test_recall"] < 0.1
    assert fit(threshold=0.5, class_weights="balanced")["test_recall"] > 0.6
    result = fit()
    assert result["test_recall"] > 0.2
    assert result["threshold"] < 0.3
    predicted, test = predictions(hopmill, tmp_path / "out.csv")["prediction"], rare.splits["test"]
    assert metrics.f1_score(rare.labels[test], predicted[test]) == pytest.approx(result["test_f1"])


def test_the_threshold_that_is_reported_is_the_one_that_predict_uses(hopmill, rare, tmp_path):
    result = hopmill.trainer("fit", "--seeds", 3, settings={"epochs": 2, "hidden": 4})
    assert len({seed["threshold"] for seed in result["seeds"]}) > 1
    table = predictions(hopmill, tmp_path / "out.parquet")
    assert (table["prediction"] == (table["probability"] > result["threshold"])).all()


def test_balanced_weights_come_from_the_training_labels(hopmill, rare):
    bundle, labels = Bundle(hopmill.bundle()), rare.labels[rare.splits["train"], 0]
    expected = compute_class_weight("balanced", classes=np.arange(2), y=labels)
    task = task_of(bundle.manifest)
    for kind, power in (("balanced", 1), ("sqrt", 0.5)):
        found = task.class_weights(kind, bundle.array("labels"), bundle.labelled_rows(Split.TRAIN))
        np.testing.assert_allclose(found, expected**power, rtol=1e-6)
