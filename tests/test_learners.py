"""A new learner, or a new task, gets every command with no other change to the trainer."""

import time

import numpy as np
import pytest
import torch
from pydantic import Field
from sklearn import linear_model, metrics

from tests.test_trainer import predictions
from trainer.api import HopDataset
from trainer.data.hop_inputs import HopInputs, HopSettings
from trainer.settings import Range
from trainer.tasks import TASKS
from trainer.tasks.base import Task
from trainer.tasks.scoring import Scorer, Scores
from trainer.training.catalog import MODELS, Model
from trainer.training.learner import History, Learner


class RidgeSettings(HopSettings):
    penalty: float = Field(10.0, gt=0, description="On the squared weights.")

    def search_space(self, manifest):
        return {"penalty": Range(0.1, 100.0, is_log=True)}


class Ridge(Learner):
    """Least squares on one-hot labels, solved in NumPy in one go."""

    def fit(self, data, control):
        started, rows = time.perf_counter(), data.train_rows
        (batch,) = self.inputs.loader(data.train_bundle)(rows, len(rows))
        x, y = batch.tensors[0].flatten(1).numpy(), np.eye(self.task.num_outputs)[batch.labels]
        self.matrix = np.linalg.solve(x.T @ x + self.settings.penalty * np.eye(x.shape[1]), x.T @ y)
        loss, seconds = float(np.mean((x @ self.matrix - y) ** 2)), time.perf_counter() - started
        epoch = {"train_loss": loss, "seconds": seconds, "waiting_seconds": 0}
        return History([epoch | self.validate(self.inputs.loader(data.valid_bundle), data)])

    def infer(self, hops):
        return torch.tensor(hops.flatten(1).numpy() @ self.matrix).float(), hops.flatten(1)

    def weights(self):
        return {"matrix": torch.tensor(self.matrix)}

    def load_weights(self, weights):
        self.matrix = weights["matrix"].numpy()


def test_a_learner_with_no_torch_loop_gets_every_command(ready, graph, tmp_path, monkeypatch):
    monkeypatch.setitem(MODELS, "ridge", Model(RidgeSettings, HopInputs, Ridge))
    result = ready.trainer("fit", "--model", "ridge", settings={"penalty": 3})
    assert ready.trainer("evaluate")["seeds"] == result["seeds"]
    assert result["parameters"] == 4 * 41 * 3

    train, test = (HopDataset(ready.bundle(), split) for split in ("train", "test"))
    ((x, y),), ((test_x, test_y),) = train.batches(100), test.batches(100)
    scale, _ = torch.load(f"{result['run']}/seed-0/checkpoint.pt")["calibration"]
    oracle = linear_model.Ridge(3, fit_intercept=False).fit(x.flatten(1), np.eye(3)[y])
    expected = (scale * torch.tensor(oracle.predict(test_x.flatten(1)))).softmax(dim=1).max(dim=1)
    table = predictions(ready, tmp_path / "out.csv").loc[test.nodes]
    np.testing.assert_allclose(table.probability, expected.values, atol=1e-4)
    assert result["test"] == metrics.accuracy_score(test_y, expected.indices)

    ready.invoke("trainer", "report", "--output", tmp_path / "page.html")
    assert "<th>hop 3</th>" in (tmp_path / "page.html").read_text()
    assert list(ready.trainer("tune", "--model", "ridge", "--trials", 2)["settings"]) == ["penalty"]


class Regression(Task):
    """Takes a class's number as the quantity to predict."""

    metrics, num_outputs = ("r2",), 1

    def loss(self, outputs, labels, weights=None):
        return torch.nn.functional.mse_loss(outputs[:, 0].float(), self.targets(labels))

    def scorer(self, metric, threshold):
        def score(predicted, true):
            return Scores({"r2": float(metrics.r2_score(true, predicted))})

        return Scorer.of_rows(self.loss, lambda outputs: outputs[:, 0], score)

    def prediction_columns(self, outputs, threshold):
        return {"prediction": outputs[:, 0].numpy()}


def test_a_task_is_one_class(ready, graph, tmp_path, monkeypatch):
    monkeypatch.setitem(TASKS, "multiclass", Regression)
    result, test = ready.trainer("fit", settings={"epochs": 2, "hidden": 4}), graph.splits["test"]
    table = predictions(ready, tmp_path / "out.csv").loc[test]
    assert list(table) == ["prediction", "split", "label", "used_for"]
    expected = metrics.r2_score(graph.labels[test, 0], table.prediction)
    assert (result["metric"], result["test"]) == ("r2", pytest.approx(expected, rel=1e-4))
    ready.invoke("trainer", "report", "--output", tmp_path / "page.html")
    assert "Confusion matrix" not in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize("model", MODELS)
def test_every_setting_is_listed_with_its_default_and_a_description(hopmill, model):
    rows = hopmill.trainer("settings", "--model", model)["settings"]
    defaults = MODELS[model].settings_type().model_dump()
    assert {row["name"]: row["default"] for row in rows} == defaults
    assert all(row["description"].endswith(".") for row in rows)
    lines = hopmill.invoke("trainer", "settings", "--model", model).stdout.splitlines()[3:]
    for row, line in zip(rows, lines, strict=True):  # In a pipe, nothing is wrapped.
        assert line.startswith(row["name"])
        assert line.endswith(row["description"])
