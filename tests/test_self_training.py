"""Learning from unlabelled nodes."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy.special import expit, softmax
from torch import nn

from hopmill.bundle import Bundle
from tests.test_resume import failing_after
from trainer.api import fit
from trainer.runs.folder import Run
from trainer.tasks import task_of
from trainer.training import training_set
from trainer.training.loop import Loop
from trainer.training.training_set import TrainingSet

ALL_ROWS = {"neighbor2seq.rows": "all"}
# The teacher is then sure of some nodes within a few steps.
EAGER = {"epochs": 6, "batch_size": 4, "learning_rate": 0.1, "averaging": 0.5, "self_training": 1}


def curve(hopmill, *options, **changes):
    run = hopmill.trainer("fit", "--model", "sgc", *options, settings=EAGER | changes)["run"]
    return [epoch["valid_loss"] for epoch in Run(Path(run)).history(0)]


def test_only_sure_guesses_are_learned():
    logits, guessed = 2 * np.random.default_rng(0).standard_normal((2, 200, 4))
    shares = softmax(guessed, axis=1)
    given = softmax(logits, axis=1)[np.arange(200), shares.argmax(axis=1)]
    by_class = np.where(shares.max(axis=1) > 0.8, -np.log(given), 0)
    by_label = np.select(
        [expit(guessed) > 0.8, expit(guessed) < 0.2],
        [-np.log(expit(logits)), -np.log(1 - expit(logits))],
    )
    for name, expected in (("multiclass", by_class), ("multilabel", by_label)):
        assert 0.1 < np.mean(expected > 0) < 0.9
        task = task_of(SimpleNamespace(task=name, classes=range(4)))
        found = task.pseudo_label_loss(torch.tensor(logits), torch.tensor(guessed))
        assert found.item() == pytest.approx(expected.mean())


@pytest.mark.parametrize("inductive", [False, True])
def test_it_takes_no_validation_or_test_node(hopmill, graph, tmp_path, monkeypatch, inductive):
    hidden = graph.splits["train"][:2]
    graph.labels[[*hidden, graph.splits["valid"][0], graph.splits["test"][0]]] = np.nan
    hopmill.run(graph.write_csv(tmp_path / "toy"), settings=ALL_ROWS | {"inductive": inductive})
    bundle = Bundle(hopmill.bundle())
    data = TrainingSet.of(bundle, None)
    expected = {*hidden, *([] if inductive else np.flatnonzero(graph.split_codes == 0))}
    assert set(bundle.array("node_index")[data.unlabelled_rows()]) == expected
    monkeypatch.setattr(training_set, "POOL_PER_LABEL", 1)
    assert len(data.unlabelled_rows()) == min(8, len(expected))


def test_it_changes_the_model_without_reading_those_nodes_labels(hopmill, graph, raw):
    hopmill.run(raw, settings=ALL_ROWS)
    first = curve(hopmill)
    assert first != curve(hopmill, self_training=0)
    is_changed = np.isin(graph.split_codes, [0, 3])
    graph.labels[is_changed] = (graph.labels[is_changed] + 1) % 3
    hopmill.run(graph.write_csv(raw), settings=ALL_ROWS)
    assert curve(hopmill) == first


def test_it_resumes_within_an_epoch_under_another_loading(hopmill, raw, tmp_path, monkeypatch):
    hopmill.run(raw, settings=ALL_ROWS)
    out, chosen = ["--out", tmp_path / "run"], {"input_dropout": 0.3}
    with monkeypatch.context() as patch:
        stop = failing_after(10, Loop._step, KeyboardInterrupt())
        patch.setattr(Loop, "_step", stop)
        hopmill.trainer("fit", "--model", "sgc", *out, settings=EAGER | chosen, status=1)
    resumed = curve(hopmill, *out, **chosen, loading="background")
    assert resumed == curve(hopmill, **chosen)


def test_the_teacher_has_the_latest_batch_statistics(hopmill, raw):
    hopmill.run(raw, settings=ALL_ROWS)
    norm, seen = nn.BatchNorm1d(4 * 41), []
    norm.register_forward_pre_hook(
        lambda own, _: None if own.training else seen.append(own.num_batches_tracked.item())
    )
    module = nn.Sequential(nn.Flatten(), norm, nn.Linear(4 * 41, 3))
    fit(module, hopmill.bundle(), **EAGER | {"epochs": 1})
    assert seen[:3] == [0, 2, 4]  # Each step trains on two batches.


@pytest.mark.parametrize(
    ("chosen", "advice"),
    [({}, "neighbor2seq.rows=all."), (ALL_ROWS | {"inductive": True}, "no others may be used.")],
)
def test_a_bundle_without_such_nodes_is_explained(hopmill, raw, chosen, advice):
    hopmill.run(raw, settings=chosen)
    assert advice in hopmill.trainer("fit", settings=EAGER, status=2)
