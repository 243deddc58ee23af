"""Against the `ogb` package: its saver, its loader and its evaluator."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from ogb.io import DatasetSaver
from ogb.nodeproppred import Evaluator, NodePropPredDataset

from tests.support.graphs import Graph, random_graph
from tests.support.oracle import assert_bundle_matches


@pytest.fixture(autouse=True)
def _let_ogb_load_its_own_pickles(monkeypatch, recwarn):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")


def save_with_ogb(graph, folder, order="C", convert=np.asarray):
    saver = DatasetSaver("ogbn-toy", is_hetero=False, version=1, root=str(folder / "saved"))
    arrays = {"edge_index": graph.edges.T, "node_feat": graph.features}
    arrays = {key: np.asarray(value, order=order) for key, value in arrays.items()}
    saver.save_graph_list([arrays | {"num_nodes": graph.nodes}])
    saver.save_target_labels(graph.labels)
    saver.save_split({name: convert(nodes) for name, nodes in graph.splits.items()}, "random")
    (folder / "mapping").mkdir()
    (folder / "mapping" / "README.md").touch()
    saver.copy_mapping_dir(str(folder / "mapping"))
    saver.save_task_info("multiclass classification", "acc", 3)
    return saver, saver.get_meta_dict()


def load_with_ogb(meta):
    dataset = NodePropPredDataset("ogbn-toy", meta_dict=meta)
    arrays, labels = dataset[0]
    splits = {name: np.asarray(nodes) for name, nodes in dataset.get_idx_split().items()}
    return Graph(arrays["edge_index"].T, arrays["node_feat"], labels, splits)


@pytest.mark.parametrize(("order", "convert"), [("C", np.asarray), ("F", torch.as_tensor)])
def test_a_saved_dataset_reads_as_through_ogbs_loader(hopmill, graph, tmp_path, order, convert):
    graph.labels[graph.split_codes == 0] = np.nan
    saver, meta = save_with_ogb(graph, tmp_path, order, convert)
    saver.zip()
    loaded = load_with_ogb(meta)
    chosen = {"csr.direction": "out", "neighbor2seq.rows": "all"}
    for name, path in {"folder": meta["dir_path"], "zip": meta["dir_path"] + ".zip"}.items():
        hopmill.run(path, "--name", name, settings=chosen)
        assert_bundle_matches(hopmill.bundle(name), loaded, "out", rows="all")


@pytest.mark.parametrize("layout", [["ogb-csv"], ["ogb-binary"], ["ogb-binary", "--compress"]])
def test_ogbs_loader_reads_what_generate_writes(hopmill, graph, tmp_path, layout):
    dataset, folder = "synthetic:demo,nodes=150,targets=60", tmp_path / "generated"
    hopmill.invoke("pipeline", "generate", dataset, folder, "--layout", *layout)
    (folder / "processed").mkdir()
    _, meta = save_with_ogb(graph, tmp_path)
    loaded = load_with_ogb(meta | {"dir_path": str(folder), "binary": str(layout != ["ogb-csv"])})
    for name, source in {"direct": dataset, "files": folder}.items():
        hopmill.run(source, "--name", name, settings={"csr.direction": "in"})
        assert_bundle_matches(hopmill.bundle(name), loaded, "in")


def test_our_accuracy_is_the_evaluators(hopmill, tmp_path):
    graph = random_graph(1, nodes=300, targets=300)
    graph.labels[graph.splits["test"][:7]] = np.nan
    _, meta = save_with_ogb(graph, tmp_path)
    shutil.copytree(meta["dir_path"], hopmill.root / "ogbn-papers100M" / "raw" / "papers100M-bin")
    hopmill.run("ogbn-papers100M", "--stage", "neighbor2seq")
    result = hopmill.trainer("fit", settings={"epochs": 3})
    hopmill.invoke("trainer", "predict", "--output", output := Path(tmp_path / "out.parquet"))
    predicted = pd.read_parquet(output).set_index("id")["prediction"]
    for split in ("valid", "test"):
        nodes = graph.splits[split]
        given = {"y_true": graph.labels[nodes], "y_pred": predicted[nodes].to_numpy()[:, None]}
        assert result[split] == Evaluator("ogbn-papers100M").eval(given)["acc"]
