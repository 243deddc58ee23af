"""What a predictions file says, which nodes a score is on, and what neither may depend on."""

import csv
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest
import torch
from sklearn import metrics
from torch import nn

from hopmill.bundle import Bundle
from hopmill.errors import InputError
from tests.support.commands import BOTH_BUNDLES, Hopmill
from tests.support.graphs import flip_byte, random_graph
from tests.support.tables import Tables
from tests.test_fixtures import ARCHIVE, AS_MADE
from tests.test_trainer import predictions
from trainer.api import HopDataset, fit
from trainer.data import inputs
from trainer.data.hop_files import HopFiles
from trainer.data.subgraph_inputs import SubgraphLoader, SubgraphSettings
from trainer.models.neighbor2seq import Conv
from trainer.results.predict import write_predictions

ONE_BLOCK = {"store.chunk_bytes": "1MB"}
QUICK = {"epochs": 2, "hidden": 8, "batch_size": 25}
KINDS = {"conv": "hops", "seignn": "subgraphs"}


def accounts():
    """Sorted by label, of which a fifth is missing. Ten nodes are in no split."""
    graph = random_graph(0, nodes=300, edges=900, features=3, targets=290)
    tables = Tables.of(graph, ids=np.arange(300) + 5000)
    nodes = tables.nodes
    nodes["label"] = np.where(nodes.f0 > 0.3, "=fraud", "ok")
    tables.nodes = nodes.assign(label=nodes.label.mask(nodes.index % 5 == 0)).sort_values("label")
    return tables


def export(hopmill, tables, name, suffix="csv", settings=None):
    folder = tables.write(hopmill.root.parent / name, suffix)
    (folder / "dataset.yaml").write_text('positive: "=fraud"')
    hopmill.run(folder, *BOTH_BUNDLES, settings=ONE_BLOCK | (settings or {}))
    return hopmill.root / name / "bundles"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A run of each kind, named after its model, whose bundle is then gone; and a copy of that."""
    hopmill = Hopmill(tmp_path_factory.mktemp("accounts") / "root")
    bundles, hopmill.results = export(hopmill, accounts(), "toy"), {}
    for model in KINDS:
        out = hopmill.root / model
        hopmill.results[model] = hopmill.trainer(
            "fit", "--model", model, "--out", out, settings=QUICK
        )
    hopmill.own = bundles.rename(hopmill.root / "own")
    return hopmill


@pytest.fixture(scope="module")
def resplit(trained):
    """The same nodes in another order and split, with their ids as Parquet's integers."""
    tables = accounts()
    splits = np.random.default_rng(1).permutation(tables.nodes.split)
    tables.nodes = tables.nodes.assign(split=splits).iloc[::-1]
    old = accounts().nodes.set_index("id")
    used_for = old.split.where(old.label.notna() & (old.split != "test"))
    nodes = tables.nodes.set_index("id").assign(used_for=used_for)
    return nodes, export(trained, tables, "resplit", "parquet")


def assert_same_cells(found, expected):
    assert found.fillna("").to_dict() == expected.fillna("").to_dict()


@pytest.mark.parametrize("model", KINDS)
def test_a_file_names_the_class_and_each_rows_split_and_label(trained, tmp_path, model):
    said = trained.predict(tmp_path / "out.parquet", model, "--bundle", trained.own / KINDS[model])
    table, nodes = pd.read_parquet(tmp_path / "out.parquet"), accounts().nodes.set_index("id")
    assert list(table)[:4] == ["id", "prediction", "probability", "probability_=fraud"]
    assert table["probability"].equals(table["probability_=fraud"])
    assert "`probability` is for '=fraud'" in said
    table = table.set_index(table.id.astype(int))
    assert_same_cells(table.split, nodes.split)
    assert_same_cells(table.label, nodes.label)
    test = table[(table.split == "test") & table.label.notna()]
    expected = metrics.roc_auc_score(test.label == "=fraud", test.probability)
    assert trained.results[model]["test"] == pytest.approx(expected)


def test_labels_stay_text_in_csv_and_several_stay_a_list(hopmill, tables, tmp_path):
    labels = [["=sum", "007"], ["007"], None, ["=sum"]] * 10
    tables.nodes["label"] = labels
    hopmill.run(tables.write(tmp_path / "toy", "parquet"), settings=ONE_BLOCK)
    hopmill.trainer("fit", settings=QUICK)
    found = predictions(hopmill, tmp_path / "out.parquet").label[tables.nodes.id]
    assert [own if own is None else set(own) for own in found] == [x and set(x) for x in labels]
    hopmill.predict(tmp_path / "out.csv")
    with (tmp_path / "out.csv").open(newline="") as file:
        cells = [row["label"] for row in csv.DictReader(file)]
    assert cells[:4] == ["007;'=sum", "007", "", "'=sum"]


@pytest.mark.parametrize("model", KINDS)
def test_another_split_never_passes_a_seen_node_off_as_held_out(trained, resplit, tmp_path, model):
    nodes, bundle = resplit[0], ["--bundle", resplit[1] / KINDS[model]]
    table = predictions(trained, tmp_path / "out.csv", model, *bundle).loc[nodes.index]
    assert_same_cells(table.used_for, nodes.used_for)
    assert_same_cells(table.split, nodes.split)

    result, labelled = trained.trainer("evaluate", model, *bundle), nodes[nodes.label.notna()]
    for split, seen in (("test", ["train", "valid"]), ("valid", ["train"])):
        own = labelled[labelled.split == split]
        fresh = own[~own.used_for.isin(seen)]
        assert result[f"{split}_nodes"] == len(fresh) > 0
        assert result[f"{split}_nodes_left_out"] == len(own) - len(fresh) > 0
        expected = metrics.roc_auc_score(fresh.label == "=fraud", table.probability[fresh.index])
        assert result[split] == pytest.approx(expected)
    said = trained.invoke("trainer", "evaluate", model, *bundle).stderr
    assert f"Left out {result['test_nodes_left_out']} of the" in said


def test_a_seen_node_is_known_though_its_id_has_been_through_a_float(trained, resplit, tmp_path):
    tables = accounts()
    tables.nodes["id"] = tables.nodes.id.astype(float)
    bundle = export(trained, tables, "floats") / "hops"
    table = predictions(trained, tmp_path / "out.csv", "conv", "--bundle", bundle)
    assert_same_cells(table.used_for.loc[resplit[0].index], resplit[0].used_for)


def test_a_dataset_like_another_leaves_out_the_seen_nodes(trained, resplit):
    nodes, first = resplit[0], HopDataset(trained.own / "hops")
    with pytest.warns(UserWarning, match="Left out"):
        test = HopDataset(resplit[1] / "hops", "test", like=first)
    is_fresh = (nodes.split == "test") & nodes.label.notna() & nodes.used_for.isna()
    assert test.nodes.tolist() == np.flatnonzero(is_fresh).tolist()


def test_a_split_with_no_unseen_test_node_is_refused(trained):
    tables = accounts()
    tables.nodes["split"] = tables.nodes.split.replace({"train": "test", "test": "train"})
    bundle = export(trained, tables, "reversed") / "hops"
    assert "is held out" in trained.trainer("evaluate", "conv", "--bundle", bundle, status=2)
    with pytest.raises(InputError, match="is held out"):
        HopDataset(bundle, "test", like=HopDataset(trained.own / "hops"))


def test_a_damaged_record_is_not_trusted(trained, resplit, tmp_path):
    run = shutil.copytree(trained.root / "conv", tmp_path / "run")
    flip_byte(run / "training-data" / "nodes.parquet", 60)
    said = trained.predict(tmp_path / "out.csv", run, "--bundle", resplit[1] / "hops")
    assert "which of these nodes it was trained on" in said
    assert set(pd.read_csv(tmp_path / "out.csv").used_for) == {"unknown"}


@pytest.mark.parametrize(
    ("model", "chosen"),
    [("conv", {"neighbor2seq.label_hops": 1}), ("seignn", {})],
)
def test_without_ids_the_same_nodes_are_told_from_an_unrelated_graphs(
    hopmill, tmp_path, model, chosen
):
    def bundle_of(graph, name):
        stage = "ppr" if model == "seignn" else "neighbor2seq"
        settings = ONE_BLOCK | chosen | {"inductive": True}
        report = hopmill.run(
            graph.write_binary(tmp_path / name), "--stage", stage, settings=settings
        )
        return report["bundles"][KINDS[model]]

    first, other = (random_graph(seed, 200, 600, 4, targets=180) for seed in (0, 1))
    hopmill.trainer("fit", "--bundle", bundle_of(first, "toy"), settings=QUICK)
    later = replace(first, splits=other.splits, edges=other.edges)
    seen = {*first.splits["train"], *first.splits["valid"]}
    result = hopmill.trainer("evaluate", "--bundle", bundle_of(later, "toy"))
    assert result["test_nodes"] == len(set(later.splits["test"]) - seen)
    result = hopmill.trainer("evaluate", "--bundle", bundle_of(other, "other"))
    assert (result["test_nodes"], result["test_nodes_left_out"]) == (60, 0)


def test_a_released_run_goes_by_its_bundle_and_without_it_does_not_guess(hopmill, tmp_path):
    shutil.unpack_archive(ARCHIVE, hopmill.root)
    later = shutil.copytree(hopmill.root / "tiny" / "raw", tmp_path / "later")
    nodes = pd.read_csv(later / "nodes.csv")
    nodes.loc[[0, 1], "split"] = "test"
    nodes.to_csv(later / "nodes.csv", index=False)
    hopmill.run(later, settings=AS_MADE)
    command = ["evaluate", "conv", "--bundle", hopmill.bundle("later")]
    result = hopmill.trainer(*command)
    assert (result["test_nodes"], result["test_nodes_left_out"]) == (4, 2)
    shutil.rmtree(hopmill.bundle("tiny"))
    said = hopmill.invoke("trainer", *command, status=None).stderr
    assert re.search("which (of these )?nodes it was trained", said)


def test_no_test_label_changes_a_prediction_of_seignn(trained, tmp_path):
    tables = accounts()
    is_test = tables.nodes.split == "test"
    tables.nodes["label"] = tables.nodes.label.mask(is_test, "ok")
    bundle = export(trained, tables, "relabelled") / "subgraphs"
    run = trained.trainer("fit", "--bundle", bundle, settings=QUICK)["run"]
    found = predictions(trained, tmp_path / "out.parquet", run)
    own = ["seignn", "--bundle", trained.own / "subgraphs"]
    expected = predictions(trained, tmp_path / "out.parquet", *own)
    pd.testing.assert_frame_equal(found.iloc[:, :2], expected.iloc[:, :2], check_exact=True)


@pytest.mark.parametrize("sampler", ["ppr", "neighbor"])
def test_the_batches_that_are_scored_do_not_follow_the_file(trained, sampler):
    bundle = Bundle(trained.own / "subgraphs")
    settings = SubgraphSettings(sampler=sampler, fanout=2, sampled_hops=1)
    batches = SubgraphLoader(bundle, lambda *x: x, torch.device("cpu"), settings)
    labelled = np.flatnonzero(bundle.array("labels") >= 0)
    assert np.count_nonzero(np.diff(bundle.array("labels")[labelled])) == 1  # It is sorted.
    assert all(0 < batch.labels.float().mean() < 1 for batch in batches(labelled, 40))


def test_groups_of_one_degree_do_not_follow_the_file(hopmill, tmp_path):
    graph = random_graph(0, nodes=600, edges=0, features=2, classes=2, targets=600)
    graph.labels = np.sort(graph.labels, axis=0)
    hopmill.run(graph.write_binary(tmp_path / "toy"), settings=ONE_BLOCK)
    hopmill.trainer("fit", "--model", "sgc", settings={"epochs": 1})
    groups = hopmill.trainer("evaluate", "--by-degree")["by_degree"]
    assert [group["test"] is None for group in groups] == [False] * 5  # Each has both classes.


def test_every_score_comes_with_its_count_of_labelled_nodes(trained, tmp_path):
    counts, bundle = accounts().nodes.groupby("split").label.count(), trained.own / "hops"
    valid, test = counts["valid"], counts["test"]
    for command in (["evaluate", "conv"], ["fit", "--set", "epochs=1"]):
        printed = trained.invoke("trainer", *command, "--bundle", bundle).stdout
        assert re.search(rf"valid roc_auc: \S+ on {valid} labelled nodes", printed)
        assert re.search(rf"test roc_auc: \S+ on {test} labelled nodes", printed)
    tune = ["tune", "--bundle", bundle, "--trials", 1, "--set", "epochs=1"]
    assert f"on {valid} labelled nodes" in trained.invoke("trainer", *tune).stdout
    assert re.search(
        rf"on {valid} nodes .* on {test} nodes", trained.invoke("trainer", "runs", "conv").stdout
    )
    trained.invoke("trainer", "report", "conv", "--output", tmp_path / "page.html")
    assert f"Test ROC-AUC, {test} labelled nodes" in (tmp_path / "page.html").read_text()
    module = nn.Sequential(nn.Flatten(), nn.Linear(np.prod(HopDataset(bundle).shape), 2))
    for result in (*trained.trainer("runs", "conv")["runs"], fit(module, bundle, epochs=1)):
        assert (result["valid_nodes"], result["test_nodes"]) == (valid, test)


def test_batches_and_writes_are_sized_by_bytes(hopmill, tmp_path, monkeypatch):
    graph = random_graph(0, nodes=300, features=500, targets=300)
    hopmill.run(graph.write_binary(tmp_path / "toy"), settings=ONE_BLOCK)
    hopmill.trainer("fit", "--model", "sgc", settings={"epochs": 1})
    expected, gathered = predictions(hopmill, tmp_path / "out.parquet"), []
    gather = HopFiles.gather
    monkeypatch.setattr(HopFiles, "gather", lambda *a: gathered.append(len(a[1])) or gather(*a))
    monkeypatch.setattr(inputs, "SCORED_BYTES", 20_000)
    monkeypatch.setattr("trainer.results.predict.WRITE_BYTES", 50_000)
    found = predictions(hopmill, tmp_path / "out.parquet", "--embeddings")
    hopmill.trainer("evaluate")
    np.testing.assert_allclose(found.probability, expected.probability, atol=1e-6)
    assert 10_000 < max(gathered) * 4 * 500 <= 20_000
    file = pyarrow.parquet.ParquetFile(tmp_path / "out.parquet")
    rows = max(file.metadata.row_group(at).num_rows for at in range(file.num_row_groups))
    assert 40_000 < rows * 4 * 500 <= 70_000


@pytest.mark.parametrize("failing", [0, 2])
def test_a_write_that_fails_in_the_background_leaves_no_file(tmp_path, monkeypatch, failing):
    def write_table(_writer, table):
        if table["id"][0].as_py() == failing:
            raise OSError("the disk is full")

    monkeypatch.setattr("trainer.results.predict.WRITE_BYTES", 1)
    monkeypatch.setattr("pyarrow.parquet.ParquetWriter.write_table", write_table)
    tables = (pa.table({"id": [row], "prediction": [0.5]}) for row in range(3))
    with pytest.raises(OSError, match="the disk is full"):
        write_predictions(tmp_path / "out.parquet", tables)
    assert not [*tmp_path.iterdir()]


def test_an_output_that_is_not_finite_is_an_error_that_names_the_row(
    trained, tmp_path, monkeypatch
):
    bundle, nodes = trained.own / "hops", accounts().nodes.reset_index()
    row = nodes.index[(nodes.split == "test") & nodes.label.notna()][3]
    marked, embed = HopDataset(bundle, "all")[row][0], Conv.embed

    def overflowing(model, hops):
        is_marked = torch.isclose(hops, marked).flatten(1).all(dim=1, keepdim=True)
        return embed(model, hops).masked_fill(is_marked, torch.nan)

    monkeypatch.setattr(Conv, "embed", overflowing)
    for said in (
        trained.predict(tmp_path / "out.csv", "conv", "--bundle", bundle, status=2),
        trained.trainer("evaluate", "conv", "--bundle", bundle, status=2),
    ):
        assert f"node '{nodes.id[row]}' (row {row})" in said
    assert not list(Path(tmp_path).iterdir())


def test_a_wild_cell_gives_finite_scores_or_is_named(hopmill, graph, raw, tmp_path):
    hopmill.run(raw, settings=ONE_BLOCK)
    hopmill.trainer("fit", settings=QUICK)
    graph.features[node := graph.splits["test"][0], 7] = 1e30
    hopmill.run(graph.write_csv(raw), settings=ONE_BLOCK)
    said = hopmill.predict(tmp_path / "out.csv", "--bundle", hopmill.bundle(), status=None)
    if (tmp_path / "out.csv").exists():
        assert pd.read_csv(tmp_path / "out.csv").probability.between(0, 1).all()
    else:
        assert f"'x7' has a value of size 1e+30 at node '{node}'" in said
