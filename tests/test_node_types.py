"""Node types, relations and the statistics of their edges, against pandas and SciPy."""

import itertools
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from hopmill.bundle import Bundle
from hopmill.errors import HopmillError
from pipeline.engine.builds import WritableBuild
from tests.support.bank import AS_GIVEN, Bank, assert_statistics, features_of, statistics_of
from tests.support.commands import Hopmill, digests
from tests.support.graphs import REAL_GRAPHS
from tests.support.tables import (
    Tables,
    assert_inspection_gives_the_same,
    labels_by_id,
    manifest_of,
    write_files,
)
from trainer.data.matching import column_differences

REAL = REAL_GRAPHS.with_name("tables")


@pytest.fixture
def bank():
    return Bank.random()


def account_statistics(bank):
    found = []
    for name, (frame, *types) in bank.relations.items():
        for direction, node_type in zip(("out", "in"), types, strict=True):
            if node_type == "account":
                found.append(statistics_of(name, frame, direction, bank.accounts.no))
    return pd.concat(found, axis=1)


@settings(max_examples=8)
@given(
    seed=st.integers(0, 99),
    payments=st.sampled_from([400, 1, 37]),
    chunk_bytes=st.sampled_from([4096, 1 << 24]),
    suffix=st.sampled_from(["csv", "parquet", "csv.gz"]),
    is_tight=st.booleans(),
)
def test_statistics_match_pandas(seed, payments, chunk_bytes, suffix, is_tight):
    bank, keys = Bank.random(seed, payments=payments), {"store.chunk_bytes": chunk_bytes} | AS_GIVEN
    # A few dozen payments may form no cycle, and would be taken for an undirected list.
    bank.keys["relations"]["pays"] |= {"features": ["amount", "fee"], "directed_statistics": True}
    with tempfile.TemporaryDirectory() as folder:
        hopmill, raw = Hopmill(Path(folder) / "root"), bank.write(Path(folder) / "toy", suffix)
        budget = ["--memory", hopmill.least_budget(raw, settings=keys)] * is_tight
        hopmill.run(raw, *budget, settings=keys)
        assert_statistics(hopmill.bundle(), account_statistics(bank))


def test_types_keep_their_ids_and_columns_apart(hopmill, bank, toy):
    hopmill.run(bank.write(toy), settings=AS_GIVEN)
    bundle, accounts = hopmill.bundle(), bank.accounts.set_index(bank.accounts.no.map(str))
    manifest, own, summed = manifest_of(bundle), features_of(bundle), features_of(bundle, 1)
    assert manifest["node_types"] == ["account", "device", "shop"]
    assert manifest["num_nodes"] == len(accounts) + accounts.device.nunique() + len(bank.shops)
    assert labels_by_id(bundle) == accounts.is_fraud.to_dict()
    # Neither a key, nor a row's id, nor the edges' copy of the label is a feature.
    assert not [name for name in own if any(w in name for w in ("t.device", "_id", "fraud"))]
    masks = {column["name"]: column["mask"] for column in manifest["columns"]}
    assert masks["shop.stars"] == masks["buys.in.count"] == "type=shop"
    assert (own["shop.stars"] == 0).all()
    assert (own["type=account"] == 1).all()

    def over_neighbours(frame, values):
        pairs = frame.drop_duplicates()
        return values[pairs.target].groupby(pairs.source.map(str).to_numpy()).sum()

    uses, orders = bank.relations["uses"][0], bank.orders
    expected = {
        "shop.stars": over_neighbours(orders, bank.shops.stars),
        "type=shop": over_neighbours(orders, bank.shops.stars * 0 + 1),
        "uses.in.count": over_neighbours(uses, uses.target.value_counts()),
    }
    expected = pd.DataFrame(expected).reindex(summed.index).fillna(0)
    np.testing.assert_allclose(summed[expected.columns], expected, rtol=1e-6)
    assert hopmill.problems() == {}
    assert_inspection_gives_the_same(hopmill, toy, settings=AS_GIVEN)


def test_files_as_people_save_them_give_the_same_features(hopmill, bank, toy):
    hopmill.run(bank.write(toy))
    expected = features_of(hopmill.bundle(), 2)
    for name in ("accounts", "payments", "orders"):
        setattr(bank, name, getattr(bank, name).sample(frac=1, random_state=0))
    hopmill.run(bank.write(toy.with_name("parquet"), "parquet"))
    bank.write(other := toy.with_name("excel"))
    bank.accounts.assign(device=bank.accounts.device.astype("Int64")).to_csv(
        other / "accounts.csv", sep=";", decimal=",", na_rep="NULL", date_format="%d/%m/%Y"
    )
    hopmill.run(other)
    for name in ("parquet", "excel"):
        found = features_of(hopmill.bundle(name), 2)
        pd.testing.assert_frame_equal(found, expected, rtol=1e-4, atol=1e-3)


def test_held_out_nodes_reach_nothing_that_training_sees(hopmill, bank, toy):
    inductive = {"inductive": True}
    hopmill.run(bank.write(toy), settings=inductive)
    is_train = bank.accounts.split == "train"
    trained, before = bank.accounts.no[is_train].map(str), manifest_of(hopmill.bundle())["columns"]
    expected = [features_of(hopmill.bundle(), hop).loc[trained] for hop in (0, 2)]

    hopmill.run(toy, settings=inductive | AS_GIVEN)
    assert_statistics(hopmill.bundle(), account_statistics(bank.without_held_out()))

    bank.accounts.loc[~is_train, ["age", "country", "bio", "device"]] = [1e6, "XX", "new", 77]
    outside = ~bank.payments.index.isin(bank.without_held_out().payments.index)
    bank.payments.loc[outside, ["amount", "fee"]] = [1e12, np.nan]
    bank.payments = pd.concat([bank.payments[outside], bank.payments])
    hopmill.run(bank.write(toy), settings=inductive)
    assert manifest_of(hopmill.bundle())["columns"] == before
    pd.testing.assert_frame_equal(features_of(hopmill.bundle()).loc[trained], expected[0])
    found = features_of(hopmill.bundle(), 2).loc[trained]
    pd.testing.assert_frame_equal(found, expected[1], rtol=1e-5, atol=1e-3)


def test_the_next_export_is_prepared_like_the_first(hopmill, bank, toy):
    hopmill.run(bank.write(toy))
    first, later = hopmill.bundle(), Bank.random()
    is_changed = later.accounts.country == "FR"
    later.accounts.loc[is_changed, "country"] = "Atlantis"
    later.accounts = later.accounts.drop(columns=["is_fraud", "split"]).assign(new=1.5)
    later.keys["node_types"]["account"]["label"] = "none"
    later.payments["tip"] = 1.0
    hopmill.run(later.write(toy.with_name("later")), "--like", first)
    before, after = features_of(first), features_of(hopmill.bundle("later"))
    before["account.country=(other)"], before["account.country=FR"] = (
        before["account.country=FR"],
        0,
    )
    pd.testing.assert_frame_equal(after, before, check_dtype=False)

    later.payments = later.payments.drop(columns="fee")
    later.accounts = later.accounts.drop(columns="country")
    message = hopmill.run(later.write(toy.with_name("less")), "--like", first, status=2)
    assert "lacks: 'account.country', 'pays.in.fee.max'" in message


def test_another_export_must_have_the_runs_weights(hopmill, bank, toy):
    hopmill.run(bank.write(toy.with_name("plain")))
    bank.keys["relations"]["pays"]["weight"] = "amount"
    hopmill.run(bank.write(toy))
    message = hopmill.run(toy.with_name("plain"), "--like", hopmill.bundle(), status=2)
    assert "relations.pays.weight must be 'amount'" in message
    then, now = (Bundle(hopmill.bundle(name)).manifest for name in ("toy", "plain"))
    assert column_differences(then, now) == [
        "its edges are weighted by nothing, and the model's by 'amount'"
    ]


def test_relations_may_share_a_file_and_the_split_finds_its_type(hopmill, refused, toy):
    keys = """
        node_types: {shop: shops.csv, product: {}, buyer: {files: buyers.csv, label: kind}}
        relations:
          buys: {files: orders.csv, source: buyer, target: product, between: [buyer, product]}
          at: {files: orders.csv, source: buyer, target: shop, between: [buyer, shop]}
        split: {train: train.txt, test: test.txt}
    """
    write_files(
        toy,
        shops_csv="id,label\n1,Corner\n",
        buyers_csv="id,kind\n1,a\n2,b\n3,a\n4,b\n",
        orders_csv="buyer,product,shop,price\n1,1,1,2.5\n2,1,1,4.5\n",
        train_txt="1\n2\n3\n",
        test_txt="4\n",
        dataset_yaml=keys.replace("at:", "buys:"),
    )
    refused(toy, "line 5: relations.buys comes twice")
    report = hopmill.run(write_files(toy, dataset_yaml=keys))
    assert report["stages"]["ingest"]["test"] == 1
    names = manifest_of(hopmill.bundle())["feature_names"]
    assert {name.split(".")[2] for name in names if name.endswith(".sum")} == {"price"}
    write_files(toy, dataset_yaml=keys.replace("label: kind", "label: none, ignore: kind"))
    hopmill.run(toy, "--name", "later", "--like", hopmill.bundle())
    assert manifest_of(hopmill.bundle("later"))["node_types"][0] == "buyer"


def test_a_rare_label_that_the_edges_give_away_is_named(hopmill, toy):
    rng, nodes = np.random.default_rng(0), 30_000
    ends = np.stack([np.arange(nodes), rng.permutation(nodes)])
    is_marked = np.arange(nodes) < 24
    labels = np.isin(np.arange(nodes), ends[:, is_marked]).astype(int)
    edges = pd.DataFrame({"source": ends[0], "target": ends[1], "reported": is_marked})
    Tables(pd.DataFrame({"id": range(nodes), "label": labels}), edges).write(toy)
    report = hopmill.run(toy, "--stage", "ingest", settings={"store.chunk_bytes": "16MiB"})
    assert [*report["stages"]["ingest"]["giveaways"]] == ["edges.reported.max"]


def test_a_plan_counts_what_a_run_makes(hopmill, bank, toy):
    planned = hopmill.pipeline("plan", bank.write(toy))["graph"]
    hopmill.run(toy, "--stage", "ingest")
    made = hopmill.pipeline("plan", toy)["graph"]
    assert (made["node_types"], made["relations"], made["edge_statistics"]) == (3, 3, 22)
    assert planned | {"features": 0, "nodes": 0} == made | {"features": 0, "nodes": 0} | {
        key: planned[key] for key in ("other_nodes", "targets")
    }
    assert made["features"] - planned["features"] == 1  # The flag of the missing ages.


def test_freed_edges_come_back_with_their_values(hopmill, bank, toy):
    freeing, inductive = {"store.keep_bytes": 0}, {"inductive": True}
    hopmill.run(bank.write(toy), settings=freeing)
    assert not list(hopmill.store().glob("ingest/edge-values/[0-9]*"))
    hopmill.run(toy, settings=freeing | inductive)
    hopmill.run(toy, "--name", "direct", settings=inductive)
    assert digests(hopmill.bundle()) == digests(hopmill.bundle("direct"))


def test_a_run_that_keeps_failing_and_losing_chunks_ends_the_same(hopmill, bank, toy, monkeypatch):
    bank.keys["relations"]["pays"]["weight"] = "amount"
    chosen = {"store.chunk_bytes": 8192, "inductive": True}
    hopmill.run(bank.write(toy), "--name", "calm", settings=chosen)
    saved, save = itertools.count(1), WritableBuild.save_receipts

    def failing(build, receipts):
        if build.name.startswith("ingest") and not next(saved) % 9:
            raise HopmillError("It has failed.")
        save(build, receipts)

    with monkeypatch.context() as patch:
        patch.setattr(WritableBuild, "save_receipts", failing)
        runs = (hopmill.run(toy, settings=chosen, status=None) for _ in range(100))
        assert [*itertools.takewhile(lambda outcome: isinstance(outcome, str), runs)][4:]
    assert digests(hopmill.bundle()) == digests(hopmill.bundle("calm"))

    shutil.rmtree(hopmill.bundle())
    damaged = {"store/ingest/features/1.0", "store/ingest/edge-values/0"}
    for chunk in damaged:
        (hopmill.root / "toy" / chunk).write_bytes(b"")
    assert damaged <= hopmill.problems().keys()
    hopmill.run(toy, settings=chosen)
    assert digests(hopmill.bundle()) == digests(hopmill.bundle("calm"))


def test_a_type_with_no_table_has_the_nodes_that_its_labels_name(hopmill, toy):
    write_files(
        toy,
        likes_csv="source,target\n1,1\n2,1\n2,2\n",
        labels_csv="id,label\n1,a\n2,b\n3,a\n",
        dataset_yaml="node_types: {item: {}, user: }\nlabels: {node_type: user}\n"
        "relations: {likes: {files: likes.csv, between: [user, item]}}\n",
    )
    hopmill.run(toy, settings=AS_GIVEN)
    assert labels_by_id(hopmill.bundle()) == {"1": "a", "2": "b", "3": "a"}
    assert [*features_of(hopmill.bundle())["likes.out.count"]] == [1, 2, 0]
    assert manifest_of(hopmill.bundle())["num_nodes"] == 5


def changing(*path, to):
    def change(bank):
        keys = bank.keys
        for key in path[:-1]:
            keys = keys[key]
        keys[path[-1]] = to

    return change


def weighing(value):
    def change(bank):
        bank.keys["relations"]["pays"]["weight"] = "amount"
        bank.payments["amount"] = bank.payments.amount.astype(object).mask(
            lambda c: c.index == 5, value
        )

    return change


def labelling_shops(bank):
    bank.shops["kind"] = ["a", "b"] * 6
    bank.keys["node_types"]["shop"]["label"] = "kind"


def naming_a_stranger(bank):
    bank.orders.loc[3, "target"] = 99


BAD = {
    "an unknown type": (
        changing("relations", "buys", "between", to=["account", "store"]),
        ["dataset.yaml, line 21: relations.buys.between", "'store'", "'shop'"],
    ),
    "no types for a relation": (
        changing("relations", "buys", to="orders.csv"),
        ["dataset.yaml, line 19: relations.buys needs `between"],
    ),
    "a mistyped key": (
        changing("relations", "buys", "weigth", to="x"),
        ["dataset.yaml, line 24", "relations.buys.weight"],
    ),
    "an unused type": (changing("node_types", "car", to={}), ["line 11: node_types.car has no"]),
    "nodes too": (changing("nodes", to="shops.csv"), ["line 1: node_types takes the place"]),
    "labels on two types": (
        labelling_shops,
        ["dataset.yaml, line 11: node_types.shop.label", "shops.csv", "node_types.account.label"],
    ),
    "a negative weight": (
        weighing(-2),
        ["payments.csv, line 7", "is -2", "Leave relations.pays.weight out"],
    ),
    "an empty weight": (weighing(np.nan), ["payments.csv, line 7", "the weight is empty"]),
    "a word as a weight": (weighing("lots"), ["payments.csv, line 7", "relations.pays.weight"]),
    "the label as a weight": (
        changing("relations", "pays", "weight", to="is_fraud"),
        ["relations.pays.weight is named like the label"],
    ),
    "the label as a key": (
        changing("relations", "uses", "target", to="is_fraud"),
        ["line 24: relations.uses has column 'is_fraud'", "give the answer away"],
    ),
    "an end that is named like the label": (
        changing("relations", "pays", "target", to="is_fraud"),
        ["relations.pays has column 'is_fraud' of payments.csv as an end"],
    ),
    "an id of another type": (
        naming_a_stranger,
        ["orders.csv, line 5: the target '99' is not a node in shops.csv"],
    ),
}


@pytest.mark.parametrize(("change", "parts"), BAD.values(), ids=BAD)
def test_a_bad_description_names_its_key_and_line(change, parts, bank, toy, refused):
    change(bank)
    refused(bank.write(toy), *parts)


@pytest.mark.skipif(not REAL.exists(), reason="the real graphs are not at hand")
@pytest.mark.parametrize("name", ["bitcoin-otc", "weibo", "freebase"])
def test_real_statistics_match_pandas(name, hopmill):
    keys = yaml.safe_load((REAL / name / "dataset.yaml").read_text())
    hopmill.run(REAL / name, settings=AS_GIVEN | {"store.chunk_bytes": "256KiB"})
    ids = features_of(bundle := hopmill.bundle(name)).index.astype(int)
    for relation, spec in keys.get("relations", {"edges": keys.get("edges")}).items():
        frame = pd.read_csv(REAL / name / spec["files"])
        for direction in ("out",) if "between" in spec else ("out", "in"):
            assert_statistics(bundle, statistics_of(relation, frame, direction, ids))


def test_a_logarithmic_scale_keeps_offsets_and_tails_apart(hopmill, toy):
    rng, nodes = np.random.default_rng(0), 200
    values = {"when": 1.7e9 + rng.permutation(nodes), "amount": 10.0 ** rng.uniform(-3, 12, nodes)}
    values["price"] = np.where(np.arange(nodes) % 25, 19.99, rng.uniform(20, 9e4, nodes))
    values["owed"] = np.where(np.arange(nodes) % 2, 1e-14, 1) * rng.uniform(1, 500, nodes)
    edges = pd.DataFrame({"source": range(nodes), "target": rng.permutation(nodes), **values})
    write_files(toy, edges_csv=edges.to_csv(index=False))
    hopmill.run(toy)
    found = features_of(hopmill.bundle()).loc[edges.source.map(str)]
    assert found["edges.out.when.mean"].std() > 0.3
    for name, given_values in values.items():
        _, ascending = np.unique(given_values, return_index=True)
        in_order = found[f"edges.out.{name}.mean"].to_numpy()[ascending]
        assert (np.diff(in_order) > 0).all()
        assert abs(in_order).max() <= 30
