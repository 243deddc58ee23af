"""A later export is compared with the training data, and what has moved is named."""

import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from hopmill.bundle import Manifest
from hopmill.columns import Column, Vocabulary
from tests.support.commands import BOTH_BUNDLES, Hopmill
from tests.support.tables import Tables
from tests.test_fixtures import ARCHIVE, AS_MADE
from trainer.api import HopDataset
from trainer.runs import drift

ONE_BLOCK = {"store.chunk_bytes": "1MB"}
DRAWS = {
    "normal": lambda rng, shape: rng.normal(size=shape),
    "heavy": lambda rng, shape: rng.lognormal(5, 3, shape),
    "count": lambda rng, shape: rng.poisson(2, shape),
    "rare": lambda rng, shape: rng.random(shape) < 0.04,
    "mostly_zero": lambda rng, shape: (rng.random(shape) < 0.1) * rng.lognormal(size=shape),
    "date": lambda rng, shape: 20240101 + rng.integers(28, size=shape),
}


class InMemory:
    """What `drift` reads of a bundle, so that hundreds of exports take a second."""

    def __init__(self, features, degrees, split=None, num_nodes=None, columns=()):
        features = np.asarray(features, np.float32)
        self.feature_batches = lambda rows: [features[rows]]
        split = np.ones(len(features)) if split is None else split
        self.array = {"degree": degrees, "split": split}.get
        self.manifest = Manifest.model_construct(
            kind="hops",
            feature_names=[f"x{column}" for column in range(features.shape[1])],
            num_nodes=num_nodes or len(features),
            settings={"inductive": False},
            files={},
            columns=columns,
            masks={column.mask for column in columns if column.mask},
        )


def random_edges(rng, nodes, count):
    """With hubs."""
    return (nodes * rng.random((count, 2)) ** 2).astype(int)


def drawn(rng, nodes, copies=1, edges_a_node=4.0):
    features = np.hstack([draw(rng, (nodes, copies)) for draw in DRAWS.values()])
    edges = random_edges(rng, nodes, int(edges_a_node * nodes))
    return features, np.bincount(edges.ravel(), minlength=nodes)


def moved(first, second):
    moves = drift.moves_in(InMemory(*second), *drift.summarise(InMemory(*first)))
    return [move.column for move in moves]


@pytest.mark.parametrize(
    ("nodes", "copies", "exports"), [(12, 1, 100), (100, 1, 100), (3000, 1, 30), (200, 500, 2)]
)
def test_exports_from_one_distribution_raise_no_alarm(nodes, copies, exports):
    rng = np.random.default_rng(0)
    for _ in range(exports):
        assert moved(drawn(rng, nodes, copies), drawn(rng, 2 * nodes, copies)) == []


@pytest.mark.parametrize(
    "change",
    [lambda x: 100 * x, lambda x: x / 100, lambda x: x + x.std(), np.zeros_like],
    ids=["times 100", "a hundredth", "shifted", "zeroed"],
)
@pytest.mark.parametrize("kind", DRAWS)
def test_only_the_changed_column_is_named(kind, change):
    rng, column = np.random.default_rng(0), list(DRAWS).index(kind)
    first, (features, degrees) = drawn(rng, 3000), drawn(rng, 3000)
    features[:, column] = change(features[:, column])
    assert moved(first, (features, degrees)) == [f"x{column}"]


@pytest.mark.parametrize(("share", "expected"), [(0, 1), (0.75, 1), (0.97, 0), (1.05, 0), (2, 1)])
def test_degrees_move_with_the_count_of_edges(share, expected):
    rng = np.random.default_rng(0)
    assert moved(drawn(rng, 3000), drawn(rng, 3000, 1, 4 * share)) == [None] * expected


def test_a_bundle_of_the_splits_nodes_is_compared_with_the_same_nodes_of_a_whole_one():
    features, degrees = drawn(np.random.default_rng(0), 3000)
    chosen = (features[:, 0] > 0) & (degrees > 5)
    whole = InMemory(features, degrees, split=chosen.astype(int))
    part = InMemory(features[chosen], degrees[chosen], num_nodes=3000)
    assert drift.moves_in(part, *drift.summarise(whole)) == []
    assert drift.moves_in(whole, *drift.summarise(part)) == []


def cities(seed, shares):
    """Four known cities and a feature for all others, and then a mask that follows the first."""
    features = np.random.default_rng(seed).multinomial(1, shares, 3000)
    words = Vocabulary(column="city", kind="categorical", words=[*"abcd"], shared=1)
    columns = [Column(name=f"x{place}", mask="x5") for place in range(4)]
    columns += [Column(name="x4", vocabulary=words), Column(name="x5")]
    return InMemory(np.hstack([features, features[:, :1]]), np.ones(3000), columns=columns)


@pytest.mark.parametrize(
    ("shares", "expected"),
    [
        ([0.42, 0.21, 0.056, 0.014, 0.3], None),  # A new city.
        ([0.857, 0, 0.114, 0.029, 0], None),  # One has vanished.
        ([0.6, 0, 0.08, 0, 0.32], None),  # Two have been renamed.
        ([0.3, 0.6, 0.08, 0.02, 0], "of its known values are"),
        ([0, 0, 0, 0, 1], "a node has 0.00 values that the model knows"),
    ],
)
def test_categories_move_together_and_may_come_and_go(shares, expected):
    summary = drift.summarise(cities(0, [0.6, 0.3, 0.08, 0.02, 0]))
    moves = drift.moves_in(cities(1, shares), *summary)
    assert [move.column for move in moves] == (["city"] if expected else [])
    assert all(expected in move.how for move in moves)


def shop(seed, nodes=800):
    rng = np.random.default_rng(seed)
    columns = {name: DRAWS[kind](rng, nodes) for name, kind in COLUMNS.items()}
    table = pd.DataFrame({"id": [f"c{node}" for node in range(nodes)], **columns})
    table["rate"] = rng.choice([0.1, 0.7], nodes)  # Which float16 rounds.
    table["label"] = np.where(table.north > 0, "yes", "no")
    edges = table.id.to_numpy()[random_edges(rng, nodes, 4 * nodes)]
    return Tables(table, pd.DataFrame(edges, columns=["source", "target"]))


COLUMNS = {"north": "normal", "east": "normal", "spent": "heavy", "visits": "count"}


def export(hopmill, tables, name, settings=None):
    folder = tables.write(hopmill.root.parent / name)
    like = [] if name == "toy" else ["--like", hopmill.root / "hops"]
    hopmill.run(folder, *BOTH_BUNDLES, *like, settings=ONE_BLOCK | (settings or {}))
    return hopmill.root / name / "bundles"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A run for each kind of bundle, named after it. The bundles are then moved away."""
    hopmill = Hopmill(tmp_path_factory.mktemp("shop") / "root")
    bundles = export(hopmill, shop(0), "toy")
    for kind in ("hops", "subgraphs"):
        options = ["--bundle", bundles / kind, "--out", hopmill.root / kind]
        hopmill.trainer("fit", *options, settings={"epochs": 1, "hidden": 4})
    hopmill.own = bundles.rename(hopmill.root / "own")
    return hopmill


def named(said):
    return set(re.findall(r"The (?:column )?'?(\w+)'? ha(?:s|ve) moved", said))


def test_an_ordinary_next_export_passes_in_silence(trained, tmp_path):
    chosen = {"neighbor2seq.dtype": "float16", "inductive": True}
    bundles = export(trained, shop(1, nodes=1000), "next", chosen)
    for kind in ("hops", "subgraphs"):
        said = trained.predict(tmp_path / "out.csv", kind, "--bundle", bundles / kind)
        assert "Warning" not in said


def test_each_command_names_what_has_moved(trained, tmp_path):
    tables = shop(0)
    nodes, tables.edges = tables.nodes, tables.edges[:1600]
    tables.nodes = nodes.assign(spent=100 * nodes.spent, north=nodes.east, east=nodes.north)
    bundles = export(trained, tables, "broken", {"neighbor2seq.dtype": "float16"})
    expected = {"spent", "north", "east"}
    for kind in ("hops", "subgraphs"):
        said = trained.predict(tmp_path / "out.csv", kind, "--bundle", bundles / kind)
        assert named(said) == {*expected, "degrees"}
        assert "'north' has moved: it has changed places with 'east'" in said
        moves = trained.trainer("evaluate", kind, "--bundle", bundles / kind)["moved"]
        assert {move["column"] for move in moves} == {*expected, None}
    with pytest.warns(UserWarning, match="'spent' has moved"):
        HopDataset(bundles / "hops", "all", like=HopDataset(trained.own / "hops"))


def test_a_released_run_is_compared_through_its_bundle(hopmill, tmp_path):
    shutil.unpack_archive(ARCHIVE, hopmill.root)
    later = Path(shutil.copytree(hopmill.root / "tiny" / "raw", tmp_path / "later"))
    nodes = pd.read_csv(later / "nodes.csv")
    nodes.assign(age=100 * nodes.age).to_csv(later / "nodes.csv", index=False)
    hopmill.run(later, settings=AS_MADE)
    command = [tmp_path / "out.csv", "conv", "--bundle", hopmill.bundle("later")]
    assert named(hopmill.predict(*command)) == {"age"}
    shutil.rmtree(hopmill.bundle("tiny"))
    assert "cannot tell whether the inputs are like" in hopmill.predict(*command)
