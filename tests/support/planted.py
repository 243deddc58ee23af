"""A user's tables whose labels have a known cause."""

import numpy as np
import pandas as pd
from scipy import sparse

from tests.support.commands import Hopmill
from tests.support.tables import Tables

COLUMNS = ["age", "rejected_rate", "spend"]
BRIEF = {"epochs": 12, "hidden": 16, "rounds": 20, "learning_rate": 0.01}
NO_LABEL_HOPS = "--set=neighbor2seq.label_hops=0"
LABELS = {
    "binary": lambda cause: np.where(cause > 0.8, "fraud", "ok"),
    "multiclass": lambda cause: np.array(["low", "mid", "top"])[np.digitize(cause, [-0.4, 0.4])],
    "multilabel": lambda cause: np.array(["a", "a;b", "b;c"])[np.digitize(cause, [-0.4, 0.4])],
    "regression": lambda cause: 1000 + 50 * cause,
}


def briefly(model, epochs):
    """The settings that hold any model to so many epochs."""
    of_trees = {"rounds": 5 * epochs} if model in ("auto", "trees") else {}
    return of_trees | ({} if model == "trees" else {"epochs": epochs})


def planted(task="binary", by="neighbours", nodes=900, seed=0, prefix="u"):
    """The cause is the neighbours' mean `rejected_rate`, or else a community that no column shows.

    In communities `age` is a weak hint, which is all that a graph without labels has to go by.
    """
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.standard_normal((nodes, len(COLUMNS))), columns=COLUMNS)
    ends = rng.integers(nodes, size=(2, 4 * nodes))
    if by == "neighbours":
        ends = ends[:, ends[0] != ends[1]]
        links = sparse.csr_array((np.ones(ends.shape[1]), tuple(ends)), (nodes, nodes))
        links = ((links + links.T) > 0).astype(float)
        cause = links @ table.rejected_rate / links.sum(axis=1).clip(1)
        cause /= cause.std()
    else:
        ends[1] = ends[0] // 30 * 30 + ends[1] % 30
        cause = rng.permutation(np.linspace(-1.7, 1.7, nodes // 30)).repeat(30)
        table["age"] += 0.25 * cause
    ids = np.array([f"{prefix}{node}" for node in range(nodes)])
    table.insert(0, "id", ids)
    table["label"] = LABELS[task](cause)
    table["split"] = rng.choice(["train", "valid", "test"], nodes, p=[0.5, 0.25, 0.25])
    return Tables(table, pd.DataFrame(ids[ends.T], columns=["source", "target"]))


def prepare(hopmill, folder, tables, *options, task=None):
    """Returns the bundle."""
    tables.write(folder)
    if task == "regression":
        (folder / "dataset.yaml").write_text("task: regression\n")
    plain = ["--dataset", folder, "--stage", "neighbor2seq", *options]
    plain += [] if "--like" in options else ["--set=neighbor2seq.label_folds=3"]  # For speed.
    hopmill.invoke("pipeline", "run", *plain)
    return hopmill.bundle(folder.name)


def trained(folder, tables, *options, task=None):
    """A root with the dataset `toy` and the run `run`, and what `fit` printed."""
    hopmill = Hopmill(folder / "root", is_plain=False)
    prepare(hopmill, folder / "toy", tables, *options, task=task)
    return hopmill, hopmill.trainer("fit", "--out", hopmill.root / "run", settings=BRIEF)
