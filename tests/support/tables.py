"""A graph as a user's own tables, written by pandas, and a bundle's rows by id."""

import json
from dataclasses import dataclass

import numpy as np
import pandas as pd
import yaml

from tests.support.commands import digests
from tests.support.graphs import SPLITS
from tests.support.oracle import adjacency, transition

CLASSES = np.array(["cat", "dog", "emu"])


def ids_of(graph):
    return np.array([f"u{node}" for node in range(graph.nodes)])


@dataclass
class Tables:
    nodes: pd.DataFrame
    edges: pd.DataFrame

    @classmethod
    def of(cls, graph, ids=None, seed=0):
        """The nodes are in a shuffled order."""
        ids = ids_of(graph) if ids is None else np.asarray(ids)
        nodes = pd.DataFrame(graph.features.astype(float)).add_prefix("f")
        nodes.insert(0, "id", ids)
        nodes.insert(1, "label", CLASSES[graph.labels[:, 0].astype(int)])
        nodes.insert(2, "split", np.array([None, *SPLITS])[graph.split_codes])
        nodes = nodes.sample(frac=1, random_state=seed).reset_index(drop=True)
        return cls(nodes, pd.DataFrame(ids[graph.edges], columns=["source", "target"]))

    def write(self, folder, suffix="csv", **options):
        folder.mkdir(parents=True, exist_ok=True)
        for name, frame in vars(self).items():
            if frame is not None:
                save = frame.to_parquet if suffix == "parquet" else frame.to_csv
                save(folder / f"{name}.{suffix}", **{"index": False} | options)
        return folder


def write_files(folder, **texts):
    """`nodes_csv="..."` is written to nodes.csv."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in texts.items():
        (folder / name.replace("_", ".")).write_bytes(
            text.encode() if isinstance(text, str) else text
        )
    return folder


def manifest_of(bundle):
    return json.loads((bundle / "manifest.json").read_text())


def by_id(bundle, name):
    """A file's rows, under the ids or, without any, the nodes' numbers."""
    has_ids = (bundle / "ids.parquet").exists()
    ids = (
        pd.read_parquet(bundle / "ids.parquet").id
        if has_ids
        else np.load(bundle / "node_index.npy")
    )
    return pd.DataFrame(np.load(bundle / f"{name}.npy"), index=list(ids))


def labels_by_id(bundle):
    classes, rows = manifest_of(bundle)["classes"], by_id(bundle, "labels")
    if rows.shape[1] == 1:
        return {id_: None if label < 0 else classes[label] for id_, label in rows[0].items()}
    return {
        id_: None if row[0] < 0 else [classes[column] for column in np.flatnonzero(row)]
        for id_, row in zip(rows.index, rows.to_numpy(), strict=True)
    }


def assert_hops_by_id(bundle, graph, ids=None, direction="undirected"):
    ids = ids_of(graph) if ids is None else ids
    step = transition(adjacency(graph, direction), "walk", self_loops=True)
    exact = graph.features.astype(float)
    for hop in range(4):
        stored = by_id(bundle, f"hop_{hop}")
        assert sorted(stored.index) == sorted(ids)
        np.testing.assert_allclose(stored.loc[ids], exact, rtol=0, atol=1e-5 * np.abs(exact).max())
        exact = step @ exact


def assert_tables_match(bundle, graph, ids=None, direction="undirected"):
    ids = ids_of(graph) if ids is None else ids
    assert_hops_by_id(bundle, graph, ids, direction)
    np.testing.assert_array_equal(by_id(bundle, "split").loc[ids, 0], graph.split_codes)
    expected = CLASSES[graph.labels[:, 0].astype(int)]
    assert labels_by_id(bundle) == dict(zip(ids, expected, strict=True))


def assert_inspection_gives_the_same(hopmill, dataset, **keywords):
    """The bundle of toy is what the printed schema gives too. Returns that schema."""
    printed = hopmill.invoke("pipeline", "inspect", "--dataset", dataset).stdout
    before = digests(hopmill.bundle())
    (dataset / "dataset.yaml" if dataset.is_dir() else dataset).write_text(printed)
    hopmill.run(dataset, "--name", "inspected", **keywords)
    assert digests(hopmill.bundle("inspected")) == before
    assert hopmill.invoke("pipeline", "inspect", "--dataset", dataset).stdout == printed
    return yaml.safe_load(printed)
