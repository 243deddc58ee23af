"""`--model trees`, against LightGBM's own objectives and the definitions of what it computes."""

import json
import pickletools
import zipfile
from pathlib import Path

import lightgbm
import numpy as np
import pytest
import torch

from hopmill.bundle import Bundle
from tests.support.commands import Hopmill
from tests.support.planted import LABELS, NO_LABEL_HOPS, planted, prepare
from tests.test_trainer import predictions
from trainer.training import boosting
from trainer.training.catalog import MODELS, Setup
from trainer.training.forest import Forest


@pytest.fixture(scope="module")
def every_task(tmp_path_factory):
    hopmill = Hopmill((folder := tmp_path_factory.mktemp("tasks")) / "root")
    for task in LABELS:
        prepare(hopmill, folder / task, planted(task), NO_LABEL_HOPS, task=task)
    return hopmill


def fit(hopmill, task, **settings):
    return hopmill.trainer(
        "fit", "--dataset", task, "--model", "trees", settings={"rounds": 60} | settings
    )


@pytest.mark.parametrize(
    ("task", "metric", "least"),
    [
        ("binary", "roc_auc", 0.95),
        ("multiclass", "accuracy", 0.8),
        ("multilabel", "micro_f1", 0.9),
        ("regression", "r2", 0.8),
    ],
)
def test_trees_learn_every_task_from_the_hops(every_task, task, metric, least):
    result = fit(every_task, task)
    assert result["metric"] == metric
    assert result["test"] > least > result["baselines"]["no_graph"]["test"] + 0.15


def test_for_the_absolute_error_they_predict_a_median(hopmill, toy, tmp_path):
    tables = planted("regression")
    tables.nodes["label"] = 10 * (tables.nodes.age > 0) + np.random.default_rng(0).lognormal(
        0, 1.5, 900
    )
    prepare(hopmill, toy, tables, NO_LABEL_HOPS, task="regression")
    fit(hopmill, "toy", metric="mae", rounds=150)
    table = predictions(hopmill, tmp_path / "out.csv").query("split == 'test'")
    assert 0.38 < (table.prediction > table.label).mean() < 0.62  # A mean would be above 77%.


@pytest.mark.parametrize("task", LABELS)
@pytest.mark.parametrize("weights", ["none", "balanced"])
def test_the_derivatives_are_those_of_the_loss(every_task, task, weights):
    setup = Setup(MODELS["trees"], {}, Bundle(every_task.bundle(task)), torch.device("cpu"))
    learner, rows = setup.model.new_learner(setup.settings, setup.bundle.manifest, 0), np.arange(40)
    learner.inputs.fit(setup.bundle, setup.data.train_rows)
    kind, labels = learner.task, setup.bundle.array("labels")
    by_class, labels = kind.class_weights(weights, labels, rows), torch.from_numpy(labels[rows])
    outputs = torch.randn(40, kind.num_outputs, generator=torch.manual_seed(0)).requires_grad_()
    (expected,) = torch.autograd.grad(kind.loss(outputs, labels, by_class), outputs)
    slope, curvature = kind.derivatives(outputs.detach(), labels, by_class)
    torch.testing.assert_close(slope / slope.norm(), expected / expected.norm())
    assert (curvature > 0).all()


def test_contributions_add_up_and_for_stumps_are_shapley_values():
    rng = np.random.default_rng(0)
    inputs, direction = rng.standard_normal((2, 300, 3), np.float32)
    data = lightgbm.Dataset(inputs, np.digitize(inputs[:, 0] + inputs[:, 1] ** 2, [0, 1]))
    for leaves in (2, 12):
        options = {"objective": "multiclass", "num_class": 3, "num_leaves": leaves, "verbose": -1}
        booster = lightgbm.train(options, data, 8)
        forest = Forest([booster.model_to_string()] * 2, 3)
        found, scores = forest.contributions(inputs, direction), forest.scores(inputs).numpy()
        np.testing.assert_allclose(scores, 2 * booster.predict(inputs, raw_score=True), atol=1e-5)
        moved = ((scores - scores.mean(axis=0)) * direction).sum(axis=1)
        np.testing.assert_allclose(found.sum(dim=1), moved, atol=1e-4)
        if leaves == 2:
            shapley = booster.predict(inputs, pred_contrib=True).reshape(300, 3, 4)[..., :3]
            expected = 2 * (shapley * direction[..., None]).sum(axis=1)
            np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize(("leaves", "rounds", "threads"), [(2, 3, 1), (31, 60, 3), (300, 2, 1)])
@pytest.mark.parametrize("has_seen_nan", [False, True])
def test_the_forest_scores_as_lightgbm_does(leaves, rounds, threads, has_seen_nan, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    rng = np.random.default_rng(0)
    inputs, labels = rng.standard_normal((1001, 7), np.float32), rng.integers(3, size=1001)
    inputs[:, 0], inputs[:, 1], inputs[:, 6] = inputs[:, 0].round(), inputs[:, 1] * 1e30, 0
    with_gaps = np.where(rng.random(inputs.shape) < 0.1, np.nan, inputs)
    options = {"objective": "multiclass", "num_class": 3, "verbose": -1, "num_threads": 1}
    boosters = [
        lightgbm.train(
            options | {"num_leaves": leaves, "min_data_in_leaf": least},
            lightgbm.Dataset(
                with_gaps if has_seen_nan else inputs, labels, params={"feature_pre_filter": False}
            ),
            rounds,
        )
        for least in (1, 1000, 200)  # Trees of every size, and some with no split.
    ]
    # The float32 nearest to a threshold may lie on either side of it.
    limits = boosters[0].trees_to_dataframe().threshold.dropna().clip(-1e38, 1e38)
    on_limits = rng.choice(limits, inputs.shape).astype(np.float32)
    forest = Forest([booster.model_to_string() for booster in boosters], 3)
    for rows in (inputs, with_gaps, on_limits, inputs[:1]):
        expected = sum(booster.predict(rows, raw_score=True, num_threads=1) for booster in boosters)
        np.testing.assert_allclose(forest.scores(rows), expected, atol=1e-6, rtol=1e-6)
    trained_on, direction = with_gaps if has_seen_nan else inputs, np.eye(3, dtype="f")[labels]
    scores, found = forest.scores(trained_on), forest.contributions(trained_on, direction)
    moved = (scores - scores.mean(dim=0))[np.arange(1001), labels]
    np.testing.assert_allclose(found.sum(dim=1), moved, atol=1e-4)


def test_a_large_training_set_is_sampled_and_the_checkpoint_has_only_tensors(
    every_task, monkeypatch, tmp_path
):
    sizes, dataset = [], lightgbm.Dataset
    monkeypatch.setattr(boosting, "MOST_BYTES", 30_000)
    monkeypatch.setattr(
        lightgbm, "Dataset", lambda x, **options: sizes.append(x.nbytes) or dataset(x, **options)
    )
    result = fit(every_task, "binary")
    assert 10_000 < max(sizes) <= 30_000
    assert result["test"] > 0.9
    with zipfile.ZipFile(Path(result["run"], "seed-0", "checkpoint.pt")) as archive:
        program = archive.read(next(n for n in archive.namelist() if n.endswith("data.pkl")))
    named = {name for code, name, _ in pickletools.genops(program) if code.name == "GLOBAL"}
    assert {name.split()[0] for name in named} <= {"torch", "torch._utils", "collections"}
    assert "no embeddings" in every_task.predict(tmp_path / "out.csv", "--embeddings", status=2)


def test_with_many_classes_large_steps_do_not_overshoot(hopmill, toy):
    tables, rng = planted(nodes=6000), np.random.default_rng(0)
    classes = tables.nodes.age.rank().astype(int) // 151
    tables.nodes["label"] = classes.mask(rng.random(6000) < 0.2, rng.integers(40, size=6000))
    prepare(hopmill, toy, tables, NO_LABEL_HOPS, "--set=neighbor2seq.hops=0")
    run = Path(fit(hopmill, "toy", rounds=5, shrinkage=0.5, column_share=1)["run"])
    (epoch,) = json.loads((run / "seed-0" / "history.json").read_text())
    assert epoch["train_loss"] < 0.5 * np.log(40)


def test_columns_that_never_vary_leave_nothing_to_split(hopmill, toy, tmp_path):
    tables = planted(nodes=60)
    tables.nodes[["age", "rejected_rate", "spend"]] = 1.0
    prepare(hopmill, toy, tables, NO_LABEL_HOPS)
    assert fit(hopmill, "toy")["baselines"]["no_graph"]["test"] == 0.5
    assert len(predictions(hopmill, tmp_path / "out.csv", "--explain")) == 60
