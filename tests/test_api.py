"""The Python API, as docs/python.md shows it."""

import os
import pickle
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn import metrics
from torch import nn
from torch.utils.data import DataLoader

from hopmill.errors import InputError
from pipeline.api import run
from tests.support.oracle import adjacency, assert_bundle_matches, transition
from trainer.api import HopDataset, fit

EXAMPLE = Path(__file__).parents[1] / "examples" / "own_model.py"


def test_the_worked_example_learns(tmp_path):
    environment = os.environ | {"HOPMILL_ROOT": str(tmp_path / "data")}
    printed = subprocess.check_output([sys.executable, EXAMPLE], cwd=tmp_path, env=environment)
    scores = [float(score) for score in re.findall(rb"accuracy (\S+)", printed)]
    assert len(scores) == 2
    assert min(scores) > 0.85


def test_run_takes_the_commands_options_and_raises_its_errors(graph, raw, tmp_path):
    chosen = {"neighbor2seq": {"hops": 2, "self_loops": False}, "csr.direction": "in"}
    report = run(raw, "neighbor2seq", chosen, root=tmp_path, name="-odd", wait=True, workers=None)
    bundle = Path(report["bundles"]["hops"])
    assert bundle == tmp_path / "-odd" / "bundles" / "hops"
    assert_bundle_matches(bundle, graph, "in", self_loops=False, hops=2)
    with pytest.raises(InputError, match=r"^Unknown setting 'hops'\. Did you mean"):
        run(raw, settings={"hops": 2}, root=tmp_path)


def test_a_dataset_holds_its_splits_hops(ready, graph):
    raw = HopDataset(ready.bundle(), "valid", inputs="raw", hops=1)
    assert (len(raw), raw.shape, raw.classes) == (10, (2, 40), [0, 1, 2])
    assert set(raw.nodes) == set(graph.splits["valid"])
    step = transition(adjacency(graph, "undirected"), "walk", self_loops=True)
    for node, (hops, label) in zip(raw.nodes, raw, strict=True):
        expected = [graph.features[node], (step @ graph.features)[node]]
        np.testing.assert_allclose(hops, expected, atol=1e-5)
        assert (label, label.dtype) == (graph.labels[node, 0], torch.int64)

    torch.testing.assert_close(raw[-1], raw[torch.tensor(9)])
    with pytest.raises(TypeError, match="'float' object cannot be interpreted as an integer"):
        raw[1.5]

    ((scaled, _),) = HopDataset(ready.bundle()).batches(100)
    assert scaled.shape == (10, 4, 41)
    np.testing.assert_allclose(scaled.mean(dim=0), 0, atol=1e-5)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_data_loader_and_batches_give_the_same_items(hopmill, raw, workers):
    hopmill.run(raw, settings={"neighbor2seq.label_hops": 2, "neighbor2seq.rows": "all"})
    dataset = HopDataset(hopmill.bundle(), "all", label_hops=2)
    for item in dataset.batches(40):
        item[0].zero_()  # What the caller does to a batch does not reach the next pass.
    expected = list(dataset.batches(40))
    assert [tuple(x.shape) for x in expected[0]] == [(40, 4, 41), (40, *dataset.label_shape), (40,)]
    loader = DataLoader(pickle.loads(pickle.dumps(dataset)), batch_size=40, num_workers=workers)
    torch.testing.assert_close([tuple(batch) for batch in loader], expected)


def test_a_later_export_is_read_like_the_one_that_was_trained_on(hopmill, tables, tmp_path):
    hopmill.run(tables.write(tmp_path / "toy"))
    tables.nodes = tables.nodes.drop(columns=["label", "split"]).iloc[:, ::-1]
    hopmill.run(tables.write(tmp_path / "later"))
    with pytest.raises(InputError, match="Give like="):
        HopDataset(hopmill.bundle("later"), "all")
    first = HopDataset(hopmill.bundle(), "all")
    later = pickle.loads(pickle.dumps(HopDataset(hopmill.bundle("later"), "all", like=first)))
    ((expected, _),), ((found, labels),) = first.batches(100), later.batches(100)
    torch.testing.assert_close(found, expected)
    assert (later.classes, set(labels.tolist())) == (["cat", "dog", "emu"], {-1})


@pytest.mark.parametrize("is_multilabel", [False, True])
def test_a_new_class_is_no_label_when_predicting_and_an_error_when_scoring(
    hopmill, tables, tmp_path, is_multilabel
):
    def export(name, names):
        labels = np.resize(names, len(tables.nodes))
        tables.nodes["label"] = [[n, "cat"] for n in labels] if is_multilabel else labels
        hopmill.run(tables.write(tmp_path / name, "parquet"))
        return hopmill.bundle(name)

    first = HopDataset(export("toy", ["cat", "dog", "emu"]))
    later = export("later", ["emu", "ant", "dog"])
    dataset = pickle.loads(pickle.dumps(HopDataset(later, "all", like=first)))
    ((_, labels),) = dataset.batches(100)
    expected = [[1, 0, 1], [1, 0, 0], [1, 1, 0]] if is_multilabel else [2, -1, 1]
    assert labels[:3].tolist() == expected
    with pytest.raises(InputError, match="classes that the model has not: 'ant'"):
        HopDataset(later, "test", like=first)


def test_fit_leaves_the_module_with_the_weights_that_it_scored(ready):
    layers = [nn.ReLU(inplace=True), nn.Flatten(), nn.BatchNorm1d(4 * 41), nn.Linear(4 * 41, 3)]
    module = nn.Sequential(*layers)
    result = fit(module, ready.bundle(), epochs=9, patience=2, learning_rate=0.1)
    assert result["valid_loss"] == result["history"][result["best_epoch"] - 1]["valid_loss"]
    assert module[2].running_mean.any()
    ((hops, labels),) = HopDataset(ready.bundle(), "test").batches(100)
    probabilities = module(hops).double().softmax(dim=1).detach()
    expected = metrics.log_loss(labels, probabilities, labels=range(3))
    assert result["test_loss"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda path: fit(nn.Linear(41, 3), path), r"returned the shape \(10, 4, 3\)"),
        (lambda path: fit(nn.Identity(), path), "no parameters"),
        (lambda path: fit(nn.Linear(41, 3), path, epoch=2), "Did you mean epochs"),
        (lambda path: fit(nn.Linear(41, 3), path, seed=2**70), "seed cannot be"),
        (lambda path: next(HopDataset(path).batches(8, seed=-1)), "seed cannot be"),
        (lambda path: HopDataset(path, "validation"), "Did you mean valid"),
        (lambda path: HopDataset(path, hops=9), "holds only 3"),
        (lambda path: HopDataset(path.parent), "is not a bundle"),
    ],
)
def test_mistakes_are_explained(ready, call, message):
    with pytest.raises(InputError, match=message):
        call(ready.bundle())
