"""A mean counts only the nodes that have the column: against dense algebra."""

import shutil

import numpy as np
import pandas as pd
import pytest
import torch

from hopmill.bundle import MANIFEST_NAME, Bundle, Split, read_manifest
from hopmill.columns import Column, Vocabulary
from hopmill.errors import InputError
from tests.support.commands import BOTH_BUNDLES, Hopmill
from tests.support.graphs import random_graph
from tests.support.oracle import adjacency, transition
from tests.support.planted import briefly
from tests.support.tables import write_files
from trainer.api import HopDataset
from trainer.data import scaling
from trainer.data.masks import Masks
from trainer.training.catalog import MODELS

PLAIN = {"store.chunk_bytes": "1MB", "ingest.encode": False, "neighbor2seq.hops": 2}
NODES, ACCOUNTS = 200, 130
# An account's age, a device's price and its constant, a column of every node, and the two masks.
MASK_OF = [4, 5, 5, None, None, None]
CONSTANT = 2


def typed_graph():
    """Only accounts are in a split. Some have no device within reach."""
    graph, rng = random_graph(0, NODES, 220, len(MASK_OF)), np.random.default_rng(1)
    is_account = np.arange(NODES) < ACCOUNTS
    graph.features = rng.normal([40, 300, 0.7, 0, 0, 0], [9, 50, 0, 1, 0, 0], (NODES, 6))
    graph.features[:, 4:] = np.stack([is_account, ~is_account], axis=1)
    graph.features[:, :3] *= graph.features[:, MASK_OF[:3]]
    graph.features = graph.features.astype(np.float32)
    graph.splits = dict(
        zip(graph.splits, np.split(rng.permutation(ACCOUNTS), [80, 105]), strict=True)
    )
    return graph


def describe(bundle, **changes):
    """Gives a bundle's columns their masks, and its first column the changes."""
    manifest = read_manifest(bundle / MANIFEST_NAME)
    names = manifest.feature_names
    columns = [
        Column(name=name, mask=None if mask is None else names[mask])
        for name, mask in zip(names, MASK_OF, strict=True)
    ]
    columns[0] = columns[0].model_copy(update=changes)
    (bundle / MANIFEST_NAME).write_text(manifest.model_copy(update={"columns": columns}).sealed())


def means_of(sums, mass):
    """NaN where no node has the column."""
    divisors = np.stack([mass if mask is None else sums[:, mask] for mask in MASK_OF], axis=1)
    return sums / np.where(divisors > 0, divisors, np.nan)


@pytest.fixture(scope="module")
def typed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("typed")
    hopmill = Hopmill(folder / "root")
    hopmill.run(typed_graph().write_binary(folder / "toy"), *BOTH_BUNDLES, settings=PLAIN)
    for kind in ("hops", "subgraphs"):
        describe(hopmill.bundle().with_name(kind))
    return hopmill


@pytest.mark.parametrize(
    ("operator", "dtype", "loading"),
    [
        ("walk", "float32", "device"),
        ("symmetric", "float16", "background"),
        ("mean", "float32", "foreground"),
    ],
)
def test_hops_are_means_over_the_nodes_that_have_the_column(hopmill, toy, operator, dtype, loading):
    graph = typed_graph()
    chosen = {"neighbor2seq.operator": operator, "neighbor2seq.dtype": dtype}
    hopmill.run(graph.write_binary(toy), settings=PLAIN | chosen)
    describe(hopmill.bundle())
    dataset = HopDataset(hopmill.bundle(), "all", loading=loading)
    found = torch.cat([hops for hops, _ in dataset.batches(50)]).numpy()
    assert dataset.shape == (3, 6 + 2 + 1)

    step = transition(adjacency(graph, "undirected"), operator, self_loops=True).toarray()
    for hop in range(3):
        power = np.linalg.matrix_power(step, hop)
        sums, mass = power @ graph.features, power.sum(axis=1)
        means, hops = means_of(sums, mass), found[:, hop]
        for column in (0, 1, 3) if hop else (0, 3):
            fitted = means[graph.splits["train"], column]
            expected = (means[dataset.nodes, column] - np.nanmean(fitted)) / np.nanstd(fitted)
            tolerance = 0.01 if dtype == "float16" else 1e-4
            np.testing.assert_allclose(hops[:, column], np.nan_to_num(expected), atol=tolerance)
        np.testing.assert_array_equal(hops[:, 6:8], sums[dataset.nodes, 4:] == 0)
        assert 0 < hops[:, 7].sum() < len(hops) or hop == 0
        assert not hops[:, CONSTANT].any()  # Its rounding errors are not blown up.
        if hop:  # A 0/1 feature's hop is a share.
            np.testing.assert_allclose(hops[:, 5], means[dataset.nodes, 5], atol=1e-3)
    assert not found[:, 0, 1].any()


def test_seignn_scales_a_column_by_the_nodes_that_have_it(typed):
    bundle, model = Bundle(typed.bundle().with_name("subgraphs")), MODELS["seignn"]
    inputs = model.inputs_type(model.settings_type(sampler="full"), bundle.manifest)
    inputs.fit(bundle, rows := bundle.labelled_rows(Split.TRAIN))
    found = next(inputs.loader(bundle)(rows, len(rows))).tensors[0].numpy()

    features, part = typed_graph().features.astype(float), bundle.array("part")
    members = np.vstack([np.eye(NODES), np.arange(part.max() + 1)[:, None] == part])
    means = means_of(members @ features, members.sum(axis=1))
    expected = means.copy()
    expected[:, CONSTANT] = 0
    for column in (0, 1, 3):
        real = means[:NODES, column]
        expected[:, column] = np.nan_to_num((means[:, column] - np.nanmean(real)) / np.nanstd(real))
    lengths = np.linalg.norm(expected, axis=1)
    expected[NODES:] *= (lengths[:NODES].mean() / lengths[NODES:])[:, None]
    expected[:NODES] = expected[part.argsort(kind="stable")]  # A batch is in the parts' order.
    np.testing.assert_allclose(found, expected, atol=1e-4)
    assert len(found) > NODES


def test_a_rare_type_is_scaled_though_a_sample_would_miss_it(monkeypatch):
    monkeypatch.setattr(scaling, "NODE_SAMPLE_SIZE", 10)
    features = np.zeros((5000, 2), np.float32)
    features[-3:] = [[10, 1], [20, 1], [30, 1]]
    (nodes := scaling.NodeScaling(2, False, Masks([1, None]))).measure(features)
    scaled = nodes(torch.tensor(features[-4:]), torch.zeros(4, dtype=torch.bool))
    np.testing.assert_allclose(scaled[:, 0], [0, -(1.5**0.5), 0, 1.5**0.5], atol=1e-6)


@pytest.mark.parametrize("model", MODELS)
def test_every_model_trains_on_masks_and_scores_the_same_again(typed, model):
    result = typed.trainer("fit", "--model", model, settings=briefly(model, 1))
    assert typed.trainer("evaluate")["seeds"] == result["seeds"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"mask": None}, "other nodes have the columns 'x0'"),
        ({"flag_of": "x3"}, "other missing values are flagged by 'x0'"),
        (
            {"vocabulary": Vocabulary(column="city", kind="categorical", words=["a"], shared=0)},
            "other categories or words for 'city'",
        ),
    ],
)
def test_a_column_with_another_meaning_is_refused(typed, tmp_path, change, message):
    describe(other := shutil.copytree(typed.bundle(), tmp_path / "other"), **change)
    with pytest.raises(InputError, match=f"{message}.*--like"):
        HopDataset(other, like=HopDataset(typed.bundle()))


def test_label_hops_pass_through_other_types_in_the_training_graph(hopmill, toy):
    rng, accounts, devices = np.random.default_rng(0), 150, 400
    uses = np.stack([rng.integers(accounts, size=900), np.arange(900) % devices], axis=1)
    table = {"id": range(accounts), "age": rng.random(accounts), "label": rng.random(accounts)}
    write_files(
        toy,
        account_csv=pd.DataFrame(table).to_csv(index=False),
        uses_csv=pd.DataFrame(uses, columns=["source", "target"]).to_csv(index=False),
        dataset_yaml="task: regression\n"
        "node_types: {account: {files: account.csv}, device: {}}\n"
        "relations: {uses: {files: uses.csv, between: [account, device]}}\n",
    )
    chosen = {"hops": 0, "label_hops": 2, "label_folds": 2, "self_loops": False}
    chosen = {f"neighbor2seq.{key}": value for key, value in chosen.items()}
    hopmill.run(toy, settings=chosen | {"inductive": True})
    bundle, adjacent = Bundle(hopmill.bundle()), np.zeros((accounts, devices))
    adjacent[*uses.T] = 1
    nodes, folds, labels = map(bundle.array, ("node_index", "label_fold", "labels"))
    walks = (adjacent @ adjacent.T)[np.ix_(nodes, nodes)]
    walks *= (folds >= 0) & (folds != folds[:, None])
    walks[folds >= 0] *= 2
    sums, weights = bundle.array("label_hop_2").T
    centres, spreads = bundle.array("label_scale").T
    np.testing.assert_allclose(weights, walks.sum(axis=1))
    np.testing.assert_allclose(centres * weights + spreads * sums, walks @ labels, atol=1e-4)
