"""`trainer fit`, `evaluate` and `predict`, on bundles that the pipeline wrote."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import metrics

from tests.support.commands import Hopmill
from tests.support.graphs import flip_byte, random_graph, real_folder
from tests.test_resume import failing_after
from trainer.training import loop
from trainer.training.loop import Loop

QUICK = {"epochs": 4, "hidden": 16}


def weights_of(run, seed=0):
    return torch.load(Path(run) / f"seed-{seed}" / "checkpoint.pt", weights_only=True)["weights"]


def predictions(hopmill, path, *options):
    hopmill.invoke("trainer", "predict", "--output", path, *options)
    return (pd.read_csv if path.suffix == ".csv" else pd.read_parquet)(path).set_index("id")


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    hopmill = Hopmill(tmp_path_factory.mktemp("demo"))
    hopmill.run("synthetic:demo,nodes=4000", settings={"store.chunk_bytes": "1MB"})
    return hopmill


@pytest.fixture(scope="module")
def untrained(tmp_path_factory):
    """As `ready`, but made once, for the tests that leave it as it is."""
    folder = tmp_path_factory.mktemp("untrained")
    hopmill = Hopmill(folder / "root")
    hopmill.run(random_graph(seed=0).write_csv(folder / "toy"))
    return hopmill


@pytest.mark.parametrize("model", ["conv", "attn", "sgc", "sign", "gamlp"])
def test_the_hops_are_what_it_learns_from(demo, model):
    narrow = {} if model == "sgc" else {"hidden": 64}
    with_hops, alone = (
        demo.trainer("fit", "--model", model, settings=chosen | narrow)["test"]
        for chosen in ({"epochs": 15}, {"epochs": 15, "hops": 0})
    )
    assert with_hops > 0.8
    assert alone < 0.55


def test_default_settings_serve_coras_140_training_nodes(hopmill):
    hopmill.run(real_folder("cora"), settings={"store.chunk_bytes": "16MiB"})
    assert hopmill.trainer("fit")["test"] > 0.78


def test_fit_evaluate_and_predict_agree(ready, graph, tmp_path):
    result = ready.trainer("fit", "--seed", 5, "--seeds", 3, settings=QUICK)
    assert result == json.loads((Path(result["run"]) / "metrics.json").read_text())
    assert [entry["seed"] for entry in result["seeds"]] == [5, 6, 7]
    assert result["test"] == pytest.approx(np.mean([entry["test"] for entry in result["seeds"]]))
    assert result["parameters"] > 4 * 40 * 16
    assert result["hardware"]["device"]
    for name in ([], [result["run"]], [Path(result["run"]).name]):
        assert ready.trainer("evaluate", *name)["seeds"] == result["seeds"]

    best, test = max(result["seeds"], key=lambda entry: entry["valid"]), graph.splits["test"]
    for name in ("out.csv", "out.parquet"):
        table = predictions(ready, tmp_path / name)
        assert list(table) == ["prediction", "probability", "split", "label", "used_for"]
        assert np.mean(table["prediction"][test] == graph.labels[test, 0]) == best["test"]
        assert table["probability"].between(1 / 3, 1).all()


@pytest.mark.parametrize("negative", [0, 1])
def test_two_classes_give_roc_auc_and_the_positive_class_probability(hopmill, tmp_path, negative):
    graph = random_graph(0, classes=2, targets=120)
    graph.labels += negative
    hopmill.run(graph.write_csv(tmp_path / "toy"))
    result, test = hopmill.trainer("fit", settings=QUICK), graph.splits["test"]
    table = predictions(hopmill, tmp_path / "out.csv").loc[test]
    truth = graph.labels[test, 0] - negative, table["probability"]
    assert (result["metric"], result["positive_class"]) == ("roc_auc", negative + 1)
    assert result["test"] == pytest.approx(metrics.roc_auc_score(*truth))
    assert result["test_average_precision"] == pytest.approx(
        metrics.average_precision_score(*truth)
    )
    assert (table["prediction"] == negative + (table["probability"] > result["threshold"])).all()


def test_several_labels_give_micro_f1_and_a_column_a_class(hopmill, graph, tmp_path):
    graph.labels = (graph.features[:, :3] > 0).astype(float)
    graph.labels[[graph.splits["train"][0], graph.splits["test"][0]]] = np.nan
    hopmill.run(graph.write_csv(tmp_path / "toy"))
    result, test = hopmill.trainer("fit", settings=QUICK), graph.splits["test"][1:]
    table = predictions(hopmill, tmp_path / "out.parquet").loc[test]
    chosen = table[[f"probability_{name}" for name in range(3)]].to_numpy() > result["threshold"]
    assert result["metric"] == "micro_f1"
    expected = metrics.f1_score(graph.labels[test], chosen, average="micro")
    assert result["test"] == pytest.approx(expected)
    lists = [row.nonzero()[0].tolist() for row in chosen]
    assert [list(row) for row in table["prediction"]] == lists
    predictions(hopmill, tmp_path / "out.csv")
    text = pd.read_csv(tmp_path / "out.csv", dtype={"prediction": str}).set_index("id").fillna("")
    assert text.loc[test, "prediction"].tolist() == [";".join(map(str, row)) for row in lists]


def test_test_labels_have_no_effect_on_the_model(ready, graph, raw):
    first = ready.trainer("fit", settings={"hidden": 16, "patience": 3})
    graph.labels[graph.splits["test"]] = (graph.labels[graph.splits["test"]] + 1) % 3
    ready.run(graph.write_csv(raw))
    second = ready.trainer("fit", settings={"hidden": 16, "patience": 3})
    assert first["test_loss"] != second["test_loss"]
    torch.testing.assert_close(weights_of(first["run"]), weights_of(second["run"]), rtol=0, atol=0)


def test_it_stops_early_and_keeps_the_epoch_that_validated_best(ready):
    result = ready.trainer("fit", settings={"hidden": 16, "patience": 5})
    history = json.loads((Path(result["run"]) / "seed-0" / "history.json").read_text())
    (seed,) = result["seeds"]
    assert len(history) == seed["epochs"] == seed["best_epoch"] + 5
    assert result["valid"] == max(epoch["valid"] for epoch in history)
    # Calibration can only lower it.
    assert 0.9 < result["valid_loss"] / history[seed["best_epoch"] - 1]["valid_loss"] <= 1


def test_it_stops_once_validation_is_perfect(hopmill, graph, tmp_path):
    graph.features = np.eye(3)[graph.labels[:, 0].astype(int)]
    hopmill.run(graph.write_csv(tmp_path / "toy"))
    result = hopmill.trainer("fit", settings={"hops": 0, "patience": 30, "dropout": 0})
    assert result["valid"] == 1
    assert result["seeds"][0]["epochs"] < 100


def test_fewer_hops_train_as_on_a_bundle_of_fewer_hops(ready, raw):
    ready.run(raw, "--variant", "one", settings={"neighbor2seq.hops": 1})
    cut = ready.trainer("fit", settings=QUICK | {"hops": 1})
    short = ready.trainer("fit", "--dataset", "toy", "--variant", "one", settings=QUICK)
    torch.testing.assert_close(weights_of(cut["run"]), weights_of(short["run"]), rtol=0, atol=0)


def test_an_interrupted_fit_resumes_to_the_same_weights(ready, tmp_path, monkeypatch):
    expected = ready.trainer("fit", "--seeds", 2, settings=QUICK)
    command = ["fit", "--seeds", 2, "--out", tmp_path / "run"]
    with monkeypatch.context() as patch:
        patch.setattr(loop, "SAVE_INTERVAL_S", 0)
        patch.setattr(Loop, "_validate", failing_after(6, Loop._validate, OSError()))
        ready.trainer(*command, settings=QUICK, status=1)
    for name in ([], [tmp_path / "run"]):  # An earlier run does not stand in for the latest.
        assert "has not finished" in ready.trainer("evaluate", *name, status=2)
    with monkeypatch.context() as patch:  # Only the last two epochs are left to run.
        patch.setattr(Loop, "_validate", failing_after(2, Loop._validate, OSError()))
        assert ready.trainer(*command, settings=QUICK)["seeds"] == expected["seeds"]
    assert "epochs was 4, and is now 5" in ready.trainer(
        *command, settings=QUICK | {"epochs": 5}, status=2
    )


def test_a_bare_fit_takes_the_dataset_most_recently_finished(ready, raw):
    ready.run(raw, "--name", "later")
    assert Path(ready.trainer("fit", settings=QUICK)["run"]).parts[-3] == "later"
    ready.run(raw)
    assert "Using toy" in ready.invoke("trainer", "fit", "--set", "epochs=1").stderr


def test_a_bundle_and_a_root_can_each_be_moved(ready, tmp_path):
    expected = ready.trainer("fit", settings=QUICK)["seeds"]
    copy = shutil.copytree(ready.bundle(), tmp_path / "alone")
    moved = Hopmill(shutil.move(ready.root, tmp_path / "moved"))
    assert moved.trainer("evaluate")["seeds"] == expected
    assert ready.trainer("fit", "--bundle", copy, settings=QUICK)["seeds"] == expected


def test_a_run_is_applied_only_to_a_bundle_that_suits_it(ready, raw, tmp_path):
    seeds = ready.trainer("fit", settings=QUICK)["seeds"]
    ready.run(raw, settings={"neighbor2seq.label_hops": 1})  # Which only adds files.
    assert ready.trainer("evaluate")["seeds"] == seeds
    ready.run(raw, settings={"neighbor2seq.rows": "all"})
    assert "has been rebuilt" in ready.trainer("evaluate", status=2)
    assert len(predictions(ready, tmp_path / "out.csv", "--bundle", ready.bundle())) == 120

    narrow = random_graph(0, features=39).write_csv(tmp_path / "narrow")
    for dataset, chosen, message in [
        (raw, {"neighbor2seq.operator": "mean"}, "neighbor2seq.operator is mean, not walk"),
        (raw, {"neighbor2seq.hops": 2}, "the model reads 3"),
        (narrow, {}, "lacks the features 'x39'"),
    ]:
        bundle = ready.run(dataset, settings=chosen)["bundles"]["hops"]
        assert message in ready.trainer("evaluate", "--bundle", bundle, status=2)


@pytest.mark.parametrize("name", ["hop_2.npy", "labels.npy", "manifest.json"])
@pytest.mark.parametrize(
    "damage", [os.unlink, lambda p: os.truncate(p, 140), lambda p: flip_byte(p, -2)]
)
def test_a_damaged_bundle_is_refused_by_name(untrained, tmp_path, name, damage):
    damaged = Hopmill(shutil.copytree(untrained.root, tmp_path / "root"))
    damage(damaged.bundle() / name)
    assert name in damaged.trainer("fit", status=2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--set", "hops=4"], "the bundle holds only 3"),
        (["--set", "hiden=4"], "Did you mean hidden?"),
        (["--set", "kernel_size=4"], "must be odd"),
        (["--set", "metric=roc_auc"], "Choose from: accuracy, macro_f1"),
        (["--set", "threshold=0.3"], "threshold is for two classes"),
        (["--set", "label_hops=1"], "--set neighbor2seq.label_hops=1"),
        (["--model", "mlp", "--set", "hops=1"], "mlp reads hop 0 alone"),
        (["--model", "sgc", "--set", "hidden=9"], "sgc has no setting hidden"),
        (["--set", "csr.direction=in"], "is a setting of `pipeline run`"),
        (["--model", "seignn"], "pipeline run --dataset toy --root"),
        (["--device", "meta"], "cannot be used"),
        (["--model", "sgc", "--set", "model=mlp"], "settings for mlp, and --model says sgc"),
        (["--recipe", "neighbor2seq-prodcts"], "Did you mean neighbor2seq-products?"),
        (["--recipe", "neighbor2seq-products", "--model", "sgc"], "is for conv and attn"),
        (["--model", "atn"], "Did you mean attn?"),
        (["--dataset", "other"], "which has toy"),
        (["--variant", "other"], "hops-other does not exist"),
        (["--device", "abacus"], "--device cpu"),
    ],
)
def test_bad_usage_is_explained_and_leaves_no_run(untrained, options, message):
    assert message in untrained.trainer("fit", *options, status=2)
    assert not (untrained.root / "toy" / "runs").exists()


def test_a_damaged_checkpoint_is_refused_by_name(ready):
    path = Path(ready.trainer("fit", settings=QUICK)["run"]) / "seed-0" / "checkpoint.pt"
    flip_byte(path, path.stat().st_size // 2)
    assert f"{path} is damaged" in ready.trainer("evaluate", status=2)


def test_a_model_too_large_for_memory_names_the_settings(ready):
    assert "or hidden from 1,000,000" in ready.trainer("fit", settings={"hidden": 10**6}, status=1)


def test_labels_of_minus_one_and_one_are_explained(hopmill, graph, tmp_path):
    graph.labels = np.where(graph.labels > 0, 1, -1)
    hopmill.run(graph.write_csv(tmp_path / "toy"))
    assert "-1 means no label" in hopmill.trainer("fit", status=2)


def test_out_never_writes_among_other_files(ready, raw):
    assert "holds other files" in ready.trainer("fit", "--out", raw, status=2)


@pytest.mark.parametrize(("split", "message"), [("train", "training"), ("valid", "validation")])
def test_a_split_without_labels_is_explained(hopmill, graph, tmp_path, split, message):
    graph.labels[graph.splits[split]] = np.nan
    hopmill.run(graph.write_csv(tmp_path / "toy"))
    assert f"no labelled {message}" in hopmill.trainer("fit", status=2)


def test_hidden_test_labels_give_no_test_score(hopmill, graph, tmp_path):
    graph.labels[graph.splits["test"]] = np.nan
    hopmill.run(graph.write_csv(tmp_path / "toy"))
    assert hopmill.trainer("fit", settings=QUICK)["test"] is None
