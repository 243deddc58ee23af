"""A trained run, applied to a later export of the graph."""

import numpy as np
import pandas as pd
import pytest
import torch

from tests.support.commands import Hopmill
from tests.support.graphs import random_graph
from tests.support.tables import Tables

BOTH = ("--stage", "neighbor2seq", "--stage", "ppr")
CHUNKS = {"store.chunk_bytes": "64KiB"}


def accounts():
    """A label that needs both a column in the tens and one in the tens of thousands."""
    rng = np.random.default_rng(0)
    tables = Tables.of(random_graph(0, nodes=600, edges=600, features=1, targets=600))
    age, income = rng.normal(size=(2, 600))
    label = np.where(age + income > 0.5, "fraud", "ok")
    tables.nodes = tables.nodes.assign(age=40 + 10 * age, income=5e4 + 2e4 * income, label=label)
    return tables


@pytest.fixture(scope="module", params=["conv", "seignn"])
def trained(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    hopmill = Hopmill(folder / "root", "ppr" if request.param == "seignn" else "neighbor2seq")
    hopmill.run(accounts().write(folder / "toy"), settings=CHUNKS)
    hopmill.result = hopmill.trainer("fit", settings={"epochs": 60})
    hopmill.predict(folder / "first.parquet", "--embeddings")
    hopmill.first = pd.read_parquet(folder / "first.parquet").set_index("id")
    return hopmill


def snapshot(hopmill, tables, tmp_path, settings=None, options=()):
    hopmill.run(
        tables.write(tmp_path / tmp_path.name), *options, settings=CHUNKS | (settings or {})
    )
    return "--bundle", hopmill.bundle(tmp_path.name)


def test_columns_on_very_different_scales_train_well(trained):
    assert trained.result["positive_class"] == "fraud"
    assert trained.result["test"] > 0.93


def test_no_labels_other_column_order_and_more_nodes(trained, tmp_path):
    tables = accounts()
    old = tables.nodes[["income", "id", "f0", "age"]]
    # These would move any statistics that were measured anew.
    new = pd.DataFrame({"id": [f"new{at}" for at in range(9)], "income": 1e9, "f0": 0, "age": 1})
    tables.nodes = pd.concat([old, new] if trained.stage != "ppr" else [old])
    like = ["--like", trained.result["run"]]
    trained.predict(tmp_path / "out.parquet", *snapshot(trained, tables, tmp_path, options=like))
    found = pd.read_parquet(tmp_path / "out.parquet").set_index("id")
    assert len(found) == len(tables.nodes)
    found, first = found.loc[trained.first.index], trained.first
    # SEIGNN's batches, and so a little of each output, follow the split.
    np.testing.assert_allclose(
        found.probability, first.probability, atol=0.1 if trained.stage == "ppr" else 1e-5
    )
    assert (found.prediction == first.prediction).mean() > 0.97


def test_classes_are_matched_by_name(trained, tmp_path):
    bundle = snapshot(trained, accounts(), tmp_path)
    (tmp_path / tmp_path.name / "dataset.yaml").write_text("positive: ok")
    snapshot(trained, accounts(), tmp_path)
    assert trained.trainer("evaluate", *bundle)["test"] == pytest.approx(trained.result["test"])
    tables = accounts()
    tables.nodes.loc[0, "label"] = "mule"
    assert "'mule'" in trained.trainer("evaluate", *snapshot(trained, tables, tmp_path), status=2)


def test_other_columns_or_settings_are_refused_by_name(trained, tmp_path):
    tables = accounts()
    tables.nodes = tables.nodes.rename(columns={"age": "years"})
    key, value = ("ppr.alpha", 0.3) if trained.stage == "ppr" else ("neighbor2seq.operator", "mean")
    bundle = snapshot(trained, tables, tmp_path, {key: value})
    message = trained.predict(tmp_path / "out.csv", *bundle, status=2)
    for part in (
        "lacks the features 'age'",
        "does not know the features 'years'",
        f"{key} is {value}",
    ):
        assert part in message
    assert not (tmp_path / "out.csv").exists()


def test_predictions_never_replace_other_data(trained, tmp_path):
    nodes = accounts().write(tmp_path) / "nodes.csv"
    assert "other than predictions" in trained.predict(nodes, status=2)
    for _ in range(2):
        trained.predict(tmp_path / "out.csv")


def test_an_embedding_is_what_the_classifier_reads(trained, tmp_path):
    saved = torch.load(f"{trained.result['run']}/seed-0/checkpoint.pt")
    weights, (scale, offsets) = saved["weights"], saved["calibration"]
    embeddings = torch.tensor(np.stack(trained.first.embedding))
    logits = (
        scale * (embeddings @ weights["classifier.weight"].T + weights["classifier.bias"]) + offsets
    )
    np.testing.assert_allclose(logits.softmax(dim=1)[:, 1], trained.first.probability, atol=1e-5)
    trained.predict(tmp_path / "out.csv", "--embeddings")
    columns = pd.read_csv(tmp_path / "out.csv").filter(like="embedding_")
    np.testing.assert_allclose(columns, embeddings, atol=1e-6)
