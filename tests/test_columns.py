"""A column keeps its signal whatever its offset, tail or outliers. Ordinary ones stay as given."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from scipy.stats import norm, rankdata
from sklearn.metrics import roc_auc_score

from hopmill.bundle import Bundle
from hopmill.columns import Column
from pipeline.stages.ingest import fitting
from pipeline.stages.ingest.columns import ColumnTable
from pipeline.stages.ingest.encoding import Encoder, choose_encoding
from tests.support.commands import ran
from tests.support.graphs import random_graph
from tests.support.layouts import write_zarr
from tests.support.tables import Tables, manifest_of
from trainer.api import HopDataset
from trainer.data.scaling import NodeScaling

NODES = 1200
ONE_BLOCK = {"store.chunk_bytes": "16MiB"}
FEW_BLOCKS = {"store.chunk_bytes": 16384}


def with_cells(values, cells):
    values = np.array(values, float)
    values[: len(cells)] = cells
    return values


# Each gives a column that rises with z, but in the rows that hold a wild value or a placeholder.
AWKWARD = {
    "dates": lambda z: 20240301 + np.floor(31 * norm.cdf(z)),
    "epoch_seconds": lambda z: 1_700_000_000 + np.floor(3600 * norm.cdf(z)),
    "epoch_nanoseconds": lambda z: 1.7e18 + 6e10 * norm.cdf(z),
    "amounts": lambda z: np.exp(13.8 + 4 * z),
    "debts": lambda z: -np.exp(-5 * z),
    "two_tails": lambda z: np.sinh(8 * z),
    "mostly_zero": lambda z: np.where(z < -0.3, 0, np.exp(10 + 4 * z)),
    "placeholder": lambda z: np.where(z < -0.3, -9999, z),
    "ages_and_999": lambda z: with_cells(np.floor(18 + 60 * norm.cdf(z)), [999] * 3),
    "wild_cell": lambda z: with_cells(z, [999999999]),
    "wild_cells": lambda z: with_cells(z, [1e30, -1e12, 1e7, 1e300]),
    "past_float32": lambda z: 1e60 * z,
    "below_float32": lambda z: 1e-60 * z,
}
ORDINARY = {
    "flag": lambda z: z > 0,
    "rare_flag": lambda z: z > 2.7,
    "embedding": lambda z: 0.03 * z,
    "age": lambda z: np.floor(18 + 60 * norm.cdf(z)),
    "year": lambda z: np.round(1985 + 15 * z),
    "income": lambda z: np.round(np.exp(10.5 + 0.5 * z)),
    "count": lambda z: np.floor(np.maximum(z, 0) ** 2),
    "constant": lambda z: 7 + 0 * z,
}


def export(kinds, nodes=NODES, seed=0):
    """The label is the sign of z. The first ten nodes train, and the last ten are test nodes."""
    rng = np.random.default_rng(seed)
    z, split = rng.normal(size=nodes), rng.choice(["train", "train", "valid", "test"], nodes)
    split[:10], split[-10:] = "train", "test"
    columns = {name: np.asarray(kind(z), float) for name, kind in kinds.items()}
    frame = pd.DataFrame({"id": range(nodes), "label": (z > 0) * 1, "split": split, **columns})
    edges = rng.integers(0, nodes, (4 * nodes, 2))
    return Tables(frame, pd.DataFrame(edges, columns=["source", "target"]))


def own_features(path):
    bundle = Bundle(path)
    rows = np.arange(len(bundle.array("split")))
    frame = pd.DataFrame(bundle.hop_reader("hop_0")(rows), bundle.array("node_index"))
    return frame.set_axis(bundle.manifest.feature_names, axis=1).sort_index()


@pytest.mark.parametrize("chosen", [{}, {"neighbor2seq.dtype": "float16", "inductive": True}])
def test_awkward_columns_keep_their_signal_and_ordinary_ones_their_numbers(hopmill, toy, chosen):
    tables = export(AWKWARD | ORDINARY)
    report = hopmill.run(tables.write(toy, "parquet"), settings=ONE_BLOCK | chosen)
    stored, labels = own_features(hopmill.bundle()), tables.nodes.label
    assert list(stored) == [*AWKWARD, *ORDINARY]
    for name in AWKWARD:
        # The two classes lie a good part of a deviation apart, where a linear layer finds them.
        gap = stored[name][labels == 1].median() - stored[name][labels == 0].median()
        assert gap > 0.8 * stored[name].std(), name
        assert roc_auc_score(labels, stored[name]) > 0.99, name
    for name in ORDINARY:
        expected = tables.nodes[name].astype(np.float32)
        np.testing.assert_allclose(
            stored[name], expected, rtol=1e-3 * bool(chosen), atol=1e-6 * bool(chosen)
        )
    ingest = report["stages"]["ingest"]
    assert ingest["curves"].keys() == AWKWARD.keys()
    assert "'amounts'" in ingest["reading"]["columns"].partition("ranks")[0]
    assert "'dates'" in ingest["reading"]["columns"].partition("ranks")[2]
    assert hopmill.problems() == {}


@pytest.mark.parametrize(
    ("column", "model", "chosen"),
    [
        ("epoch_seconds", "conv", {"neighbor2seq.dtype": "float16"}),
        ("amounts", "seignn", {"inductive": True, "partition.parts": 2}),
        ("wild_cell", "sign", {}),
        ("dates", "mlp", {"ingest.encode": False}),
    ],
)
def test_a_model_learns_the_one_column_that_decides(hopmill, toy, column, model, chosen):
    stage = "ppr" if model == "seignn" else "neighbor2seq"
    raw = export({column: AWKWARD[column]}).write(toy)
    hopmill.run(raw, "--stage", stage, settings=ONE_BLOCK | chosen)
    quick = {"epochs": 12, "batch_size": 128, "hidden": 16, "learning_rate": 0.02, "averaging": 0}
    assert hopmill.trainer("fit", "--model", model, settings=quick)["test"] > 0.98


def test_a_wild_value_in_a_held_out_row_is_clipped_and_reported(hopmill, toy):
    tables = export({"x": lambda z: z})
    tables.nodes.loc[NODES - 1, "x"] = 1e30
    report = hopmill.run(tables.write(toy), settings=FEW_BLOCKS)
    stored = own_features(hopmill.bundle()).x
    np.testing.assert_array_equal(stored[:-1], tables.nodes.x[:-1].astype(np.float32))
    assert stored[:-1].max() < stored[NODES - 1] < 50
    assert "'x': 1 value far outside" in report["stages"]["ingest"]["reading"]["columns"]


@pytest.mark.parametrize(
    ("model", "chosen"), [("conv", {}), ("gamlp", {"inputs": "raw"}), ("seignn", {})]
)
def test_a_wild_value_that_is_not_encoded_still_gets_a_finite_score(hopmill, toy, model, chosen):
    tables = export({"x": lambda z: 1e-3 * z}, nodes=200)
    tables.edges = tables.edges[(tables.edges < 190).all(axis=1)]
    tables.nodes.loc[[198, 199], "x"] = 1e30, -3e37
    stage = "ppr" if model == "seignn" else "neighbor2seq"
    plain = {"ingest.encode": False, "inductive": True, "partition.parts": 2}
    hopmill.run(tables.write(toy), "--stage", stage, settings=ONE_BLOCK | plain)
    hopmill.trainer("fit", "--model", model, settings={"epochs": 1} | chosen)
    hopmill.predict(toy / "scores.csv")
    assert pd.read_csv(toy / "scores.csv").probability.between(0, 1).all()


def test_without_encoding_the_numbers_are_as_given(hopmill, toy, refused):
    tables, plain = export(AWKWARD, nodes=100), ONE_BLOCK | {"ingest.encode": False}
    refused(tables.write(toy, "parquet"), "'past_float32'", "fit float32", settings=plain)
    tables.nodes = tables.nodes.drop(columns=["past_float32", "wild_cells"])
    hopmill.run(tables.write(toy, "parquet"), settings=plain)
    expected = tables.nodes.iloc[:, 3:].astype(np.float32)
    pd.testing.assert_frame_equal(own_features(hopmill.bundle()), expected, check_exact=True)


def test_an_infinity_is_refused_and_not_clipped(toy, refused):
    tables = export({"amounts": AWKWARD["amounts"]}, nodes=100)
    tables.nodes.loc[7, "amounts"] = np.inf
    refused(tables.write(toy, "parquet"), "'amounts' is inf", settings=ONE_BLOCK)


def test_an_array_beside_tables_is_encoded(hopmill, toy):
    tables = export({}, nodes=100)
    tables.write(toy)
    np.save(toy / "features.npy", 1.7e12 + np.arange(100.0)[:, None])
    hopmill.run(toy, settings=ONE_BLOCK)
    assert (np.diff(own_features(hopmill.bundle()).iloc[:, 0]) > 0).all()


@pytest.mark.parametrize("layout", ["ogb", "zarr"])
def test_other_layouts_are_encoded_only_if_asked(hopmill, toy, layout):
    graph = random_graph(seed=0, nodes=120, targets=120)
    graph.features[:, 0] += 1e4
    raw = graph.write_csv(toy) if layout == "ogb" else write_zarr(graph, toy, chunks=(16, 8))
    assert hopmill.run(raw, "--stage", "ingest")["stages"]["ingest"]["curves"] == {}
    asked = hopmill.run(raw, "--stage", "ingest", settings={"ingest.encode": True})
    assert asked["stages"]["ingest"]["curves"] == {"x0": "rescaled"}
    assert not asked["stages"]["ingest"]["in_place"]


def test_the_fit_reads_only_training_rows_in_any_order_and_blocks(hopmill, tmp_path, monkeypatch):
    monkeypatch.setattr(fitting, "MOST_SAMPLE_ROWS", 150)  # Of about 300, as in a large table.
    monkeypatch.setattr(fitting, "GROUP_VALUES", 600)
    tables = export(AWKWARD | ORDINARY, nodes=600)

    def fitted(name, *options, chosen):
        hopmill.run(tables.write(tmp_path / name, "parquet"), *options, settings=chosen)
        columns = manifest_of(hopmill.bundle(name))["columns"]
        return [(each["limits"], each["curve"]) for each in columns]

    first = fitted("first", chosen=ONE_BLOCK)
    assert sum(curve is not None for _, curve in first) >= len(AWKWARD) - 2
    tables.nodes.loc[tables.nodes.split != "train", [*AWKWARD, *ORDINARY]] = 5e20
    tables.nodes["label"] = tables.nodes.label.to_numpy()[::-1]
    tables.nodes = tables.nodes.sample(frac=1, random_state=0)
    assert fitted("second", "--workers", 1, chosen=FEW_BLOCKS | {"neighbor2seq.hops": 0}) == first


def test_a_mean_fill_is_not_dragged_away_by_a_wild_cell(hopmill, toy):
    tables = export({"wild": AWKWARD["wild_cell"], "plain": lambda z: z + 3}, nodes=300)
    tables.nodes.loc[299, ["wild", "plain"]] = np.nan
    hopmill.run(tables.write(toy), settings=ONE_BLOCK | {"ingest.missing_features": "mean"})
    stored = own_features(hopmill.bundle())
    assert abs(stored.wild[299] - stored.wild.median()) < 0.3 * stored.wild.std()
    assert stored.plain[299] == pytest.approx(tables.nodes.query("split == 'train'").plain.mean())


def test_the_columns_are_read_once_and_a_damaged_block_is_repaired(hopmill, toy, monkeypatch):
    reads, read = [], ColumnTable.read

    def counting(table, start, stop):
        reads.extend([start] * bool(table.names))
        return read(table, start, stop)

    monkeypatch.setattr(ColumnTable, "read", counting)
    raw = export(AWKWARD, nodes=600).write(toy, "parquet")
    planned = hopmill.pipeline("plan", raw, settings=FEW_BLOCKS)["stages"]["ingest"]
    report = hopmill.run(raw, settings=FEW_BLOCKS)
    assert len(reads) == len(set(reads)) == 2
    assert planned["units_total"] >= report["stages"]["ingest"]["units_run"] - 1
    assert not list(hopmill.store().glob("ingest/given-*/[0-9]*"))

    expected = np.load(hopmill.bundle() / "hop_0.npy")
    (hopmill.store() / "ingest" / "features" / "1.0").write_bytes(b"")
    chosen = FEW_BLOCKS | {"neighbor2seq.operator": "mean"}
    assert "ingest" in ran(hopmill.run(raw, settings=chosen))
    np.testing.assert_array_equal(np.load(hopmill.bundle() / "hop_0.npy"), expected)


def test_a_bundle_records_new_scales_that_give_the_same_features(hopmill, toy):
    tables = export({"time": lambda z: 2.0**30 + np.round(z * 64)}, nodes=100)
    hopmill.run(tables.write(toy), settings=ONE_BLOCK)
    before = manifest_of(hopmill.bundle())["columns"][0]["curve"]["given"][1]
    tables.nodes["time"] += 4096
    hopmill.run(tables.write(toy), settings=ONE_BLOCK)
    assert manifest_of(hopmill.bundle())["columns"][0]["curve"]["given"][1] == before + 4096


def test_ingest_says_how_many_of_each_split_have_labels(hopmill, toy):
    tables = export({"x": lambda z: z}, nodes=300)
    nodes = tables.nodes
    nodes["label"] = nodes.label.astype("Int64").mask((nodes.split == "test") & (nodes.id < 280))
    said = hopmill.invoke(
        "pipeline", "run", "--dataset", tables.write(toy), "--stage", "ingest", "--json"
    )
    sizes, labelled = nodes.groupby("split").size(), nodes.groupby("split").label.count()
    assert f"{sizes.valid} valid, {sizes.test} test ({labelled.test} labelled)." in said.stderr
    facts = json.loads(said.stdout)["stages"]["ingest"]
    assert {name: facts[f"{name}_labelled"] for name in sizes.index} == labelled.to_dict()


def encoded(sample, values):
    limits, curve = choose_encoding(np.sort(sample), 32)
    column = Column(name="x", limits=limits, curve=curve)
    return Encoder([column]).encode(np.array(values)[:, None])[0][:, 0]


numbers = st.floats(-1e300, 1e300) | st.integers(-3, 3).map(float)


@settings(max_examples=150)
@given(st.lists(numbers, min_size=1, max_size=60), st.lists(numbers, max_size=20))
@example([3e-115], [1.0])
def test_any_column_keeps_its_order_and_fits_float32(sample, others):
    found = encoded(sample, sorted(sample + others))
    assert (np.diff(found) >= -1e-9).all()
    assert (abs(found) < 1e20).all()


@settings(max_examples=30)
@given(st.integers(0, 2**32), st.floats(2, 10), st.sampled_from([np.exp, np.sinh]))
def test_a_heavy_tail_becomes_its_normal_scores(seed, power, tail):
    sample = tail(power * np.random.default_rng(seed).normal(size=2001))
    expected = norm.ppf((rankdata(sample) - 0.5) / len(sample))
    assert abs(encoded(sample, sample) - expected).mean() < 0.06


@settings(max_examples=100)
@given(st.integers(0, 2**32), st.integers(1, 3000), st.sampled_from(sorted(ORDINARY)))
def test_an_ordinary_column_is_left_exactly_as_it_is(seed, rows, name):
    z = np.random.default_rng(seed).normal(size=rows + 30)
    sample = np.asarray(ORDINARY[name](z), float)
    np.testing.assert_array_equal(encoded(sample, sample), sample)


def test_words_are_not_standardised_beside_an_ordinary_column(hopmill, toy):
    rng = np.random.default_rng(0)
    flags = {f"flag{n}": lambda z: rng.random(len(z)) < 0.05 for n in range(30)}
    counts = {f"count{n}": lambda z: 3 * (rng.random(len(z)) < 0.05) for n in range(30)}
    tables = export({"age": ORDINARY["age"], **flags, **counts}, nodes=600)
    hopmill.run(tables.write(toy, "parquet"), settings=ONE_BLOCK | {"ingest.encode": False})
    given = tables.nodes.iloc[:, 3:].to_numpy(np.float32)
    hops, _ = next(HopDataset(hopmill.bundle(), "all").batches(600))
    for_seignn = NodeScaling(given.shape[1], binary_features=False)
    for_seignn.measure(given)
    for scaled in (hops[:, 0, :-1], for_seignn.standardise_(torch.tensor(given))):
        np.testing.assert_allclose(scaled[:, 1:], given[:, 1:] != 0, atol=1e-6)
        assert float(scaled[:, 0].std()) == pytest.approx(1, abs=0.1)
        assert float(scaled[:, 0].mean()) == pytest.approx(0, abs=0.15)
