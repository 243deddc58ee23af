"""A bare `trainer fit` on a user's own tables: the blend, its baselines, and the weekly job."""

import json
import time

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import metrics

from tests.support.commands import Hopmill, digests
from tests.support.planted import BRIEF, LABELS, NO_LABEL_HOPS, planted, prepare, trained
from tests.test_resume import failing_after
from tests.test_trainer import predictions, weights_of
from trainer.training import boosting
from trainer.training.loop import Loop


@pytest.fixture(scope="module")
def communities(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("communities"), planted(by="communities"))


@pytest.fixture(scope="module")
def scores(communities, tmp_path_factory):
    return predictions(communities[0], tmp_path_factory.mktemp("scores") / "out.parquet", "run")


@pytest.fixture
def hopmill(tmp_path):
    return Hopmill(tmp_path / "root", is_plain=False)


def fit(hopmill, *options, **settings):
    return hopmill.trainer("fit", "--dataset", "toy", *options, settings=BRIEF | settings)


def on_test(table):
    rows = table[table.split == "test"]
    return metrics.roc_auc_score(rows.label == "fraud", rows.probability)


def assert_same_weights(first, second):
    torch.testing.assert_close(weights_of(first["run"]), weights_of(second["run"]), rtol=0, atol=0)


def test_the_first_answer_uses_the_labels_around_a_node_and_says_so(communities, scores):
    hopmill, result = communities
    assert result["model"] == "auto"
    assert result["test"] == pytest.approx(on_test(scores))
    assert result["test"] > 0.99
    assert 0.5 < result["baselines"]["no_graph"]["test"] < 0.75
    assert result["baselines"]["constant"] == {"valid": 0.5, "test": 0.5}
    assert result["base_rate"] == (scores[scores.split == "test"].label == "fraud").mean()
    shares = {member["name"]: member["share"] for member in result["members"]}
    assert sum(shares.values()) == pytest.approx(1)
    assert shares["label propagation"] + shares["network"] + shares["trees"] > 0.7
    again = hopmill.trainer("evaluate", "run")
    assert again.items() <= result.items()
    assert "with no graph" in hopmill.invoke("trainer", "evaluate", "run").stdout


def test_the_baseline_with_no_graph_knows_nothing_of_the_edges(communities, hopmill, toy):
    tables = planted(by="communities")
    tables.edges = planted(seed=1).edges.head(2000).assign(amount=1.5)
    prepare(hopmill, toy, tables)
    assert fit(hopmill)["baselines"] == communities[1]["baselines"]


def test_held_out_labels_change_no_input_and_test_labels_no_prediction(
    communities, scores, hopmill, toy, tmp_path
):
    tables, rng = planted(by="communities"), np.random.default_rng(0)
    for split in ("test", "valid"):
        rows = tables.nodes.split == split
        tables.nodes.loc[rows, "label"] = rng.permutation(tables.nodes.label[rows])
        now, then = digests(prepare(hopmill, toy, tables)), digests(communities[0].bundle())
        assert {name for name in now if now[name] != then[name]} == {"labels.npy", "manifest.json"}
        if split == "test":
            fit(hopmill)
            found = predictions(hopmill, tmp_path / "out.parquet")
            pd.testing.assert_frame_equal(found.drop(columns="label"), scores.drop(columns="label"))


def test_with_all_labels_shuffled_it_scores_at_chance(tmp_path, true_interval):
    tables = planted(by="communities")
    tables.nodes["label"] = np.random.default_rng(0).permutation(tables.nodes.label)
    hopmill, result = trained(tmp_path, tables)
    low, high = result["test_interval"]
    assert low < 0.5 < high < low + 0.25
    # A label that came back to its own row would make the training rows easy for the propagation.
    assert predictions(hopmill, tmp_path / "out.csv").probability.std() < 0.1


def test_an_unchanged_graph_with_no_labels_gets_the_same_scores(communities, scores, tmp_path):
    hopmill, tables = communities[0], planted(by="communities")
    tables.nodes = tables.nodes.drop(columns=["label", "split"]).sample(frac=1, random_state=0)
    bundle = prepare(hopmill, tmp_path / "next-week", tables, "--like", "run")
    found = predictions(hopmill, tmp_path / "out.parquet", "run", "--bundle", bundle)
    np.testing.assert_allclose(found.probability[scores.index], scores.probability, atol=1e-3)


@pytest.mark.parametrize("shared_nodes", [0, 300])
def test_nodes_that_no_label_reaches_are_scored_without_label_hops(
    communities, scores, tmp_path, shared_nodes
):
    hopmill, old = communities[0], planted(by="communities")
    tables = planted(by="communities", seed=1, prefix="new")
    truth = tables.nodes.set_index("id").label == "fraud"
    kept = old.nodes.head(shared_nodes)
    tables.nodes = pd.concat([kept, tables.nodes]).drop(columns=["label", "split"])
    tables.edges = pd.concat([old.edges[old.edges.source.isin(kept.id)], tables.edges])
    bundle = prepare(hopmill, tmp_path / f"other{shared_nodes}", tables, "--like", "run")
    said = hopmill.predict(tmp_path / "out.csv", "run", "--bundle", bundle, "--explain")
    assert ("reach 75% of the nodes" if shared_nodes else "has no label hops") in said
    found = pd.read_csv(tmp_path / "out.csv").set_index("id")
    new = found.loc[truth.index]
    assert metrics.roc_auc_score(truth, new.probability) > 0.75
    assert abs(new.probability.mean() - truth.mean()) < 0.12
    assert not new.reasons.str.contains("labels").any()
    np.testing.assert_allclose(found.probability[kept.id], scores.probability[kept.id], atol=1e-3)


def test_a_bundle_with_fewer_label_hops_still_uses_them(communities, tmp_path):
    hopmill, fewer = communities[0], "--set=neighbor2seq.label_hops=2"
    bundle = prepare(hopmill, tmp_path / "fewer", planted(by="communities"), fewer)
    assert hopmill.trainer("evaluate", "run", "--bundle", bundle)["test"] > 0.98


def test_a_class_that_only_validation_has_does_not_spoil_a_weighted_blend(hopmill, toy):
    tables = planted("multiclass", nodes=450)
    tables.nodes.loc[tables.nodes.index[tables.nodes.split == "valid"][:8], "label"] = "new"
    prepare(hopmill, toy, tables, NO_LABEL_HOPS)
    assert fit(hopmill, class_weights="balanced", metric="macro_f1")["test"] > 0.7


def test_a_named_network_reads_no_label_hops_that_were_not_asked_for(communities):
    def hops_read(*options):
        run = communities[0].trainer("fit", "--dataset", "toy", *options, settings={"epochs": 1})
        details = json.loads((communities[0].root / run["run"] / "details.json").read_text())
        return [hop["name"] for hop in details["hops"]][4:]

    assert hops_read("--model", "conv") == []
    assert hops_read("--model", "conv", "--set", "label_hops=1") == ["label hop 1"]
    assert hops_read("--set", "rounds=5") == ["label hop 1", "label hop 2", "label hops 1 to 10"]


@pytest.mark.parametrize(
    "settings",
    [
        {"kernel_size": 3, "inputs": "raw"},
        {"hops": 0, "label_hops": 1, "class_weights": "balanced"},
    ],
    ids=str,
)
def test_what_a_bare_fit_took_before_still_works(communities, tmp_path, settings):
    result = fit(communities[0], **settings, epochs=2, hidden=12, rounds=5)
    table = predictions(communities[0], tmp_path / "out.parquet", "--embeddings", "--explain")
    assert result["seeds"][0]["epochs"] == 2
    assert np.stack(table.embedding).shape == (900, 12)


def test_tables_with_only_a_subgraphs_bundle_get_seignn(hopmill, toy, tmp_path):
    hopmill.run(
        planted(nodes=120).write(toy), "--stage", "ppr", settings={"store.chunk_bytes": "16MiB"}
    )
    result = hopmill.trainer("fit", "--refit", settings={"epochs": 1, "hidden": 4})
    assert result["model"] == "seignn"
    assert "cannot give reasons" in hopmill.predict(tmp_path / "out.csv", "--explain", status=2)


@pytest.mark.parametrize("task", LABELS)
def test_predictions_are_the_mean_of_the_seeds(hopmill, tmp_path, task):
    quick = {"epochs": 2, "rounds": 5}
    prepare(hopmill, tmp_path / "toy", planted(task, nodes=300), NO_LABEL_HOPS, task=task)
    every = ["--probabilities"] * (task != "regression")

    def numbers(*seeds):
        fit(hopmill, *seeds, **quick)
        table = predictions(hopmill, tmp_path / "out.parquet", *every)
        return table.filter(regex="^probability_" if every else "^prediction")

    both, first, second = numbers("--seeds", 2), numbers("--seed", 0), numbers("--seed", 1)
    assert not np.allclose(first, second)
    np.testing.assert_allclose(both, (first + second) / 2, rtol=1e-5, atol=1e-6)
    if task in ("binary", "multiclass"):
        np.testing.assert_allclose(both.sum(axis=1), 1, atol=1e-5)


def test_it_resumes_in_any_member_to_the_same_model(communities, tmp_path, monkeypatch):
    hopmill, out = communities[0], tmp_path / "run"
    monkeypatch.setattr(boosting, "SAVED_WORK", 1)
    expected = fit(hopmill, "--refit", epochs=3)
    stops = [(Loop, "_step", 9), (boosting.Boosting, "_derivatives", 7), (Loop, "_step", 30)]
    said = ""
    for owner, name, calls in [*stops, (Loop, "_step", 45)]:
        with monkeypatch.context() as patch:
            patch.setattr(
                owner, name, failing_after(calls, getattr(owner, name), KeyboardInterrupt)
            )
            said += hopmill.trainer(
                "fit",
                "--dataset",
                "toy",
                "--refit",
                "--out",
                out,
                settings=BRIEF | {"epochs": 3},
                status=1,
            )
    assert "network: resuming after epoch 1" in said
    assert "trees: resuming after round 5" in said
    assert said.count("seed 0, network: valid") == 1
    assert_same_weights(fit(hopmill, "--refit", "--out", out, epochs=3), expected)
    assert not list(out.rglob("resume*"))


def test_minutes_bound_every_member(communities, monkeypatch):
    clock = iter(np.arange(0, 1e5, 0.25))
    monkeypatch.setattr(time, "monotonic", lambda: next(clock))
    started = time.monotonic()
    result = fit(communities[0], "--minutes", 2, epochs=500, patience=500, rounds=2000)
    assert 60 < time.monotonic() - started < 150
    assert result["test"] > 0.95


def test_tune_searches_the_network_and_the_trees(communities):
    hopmill, quick = communities[0], {"epochs": 2, "rounds": 5, "label_hops": 0}
    found = hopmill.trainer("tune", "--dataset", "toy", "--trials", 2, settings=quick)
    assert {"hidden", "dropout", "leaves", "shrinkage"} <= found["settings"].keys()
    result = hopmill.trainer("fit", "--dataset", "toy", "--config", found["config"])
    assert (result["model"], result["valid"]) == ("auto", found["valid"])


@pytest.mark.parametrize("model", ["auto", "trees", "sign"])
def test_a_refit_learns_from_every_label_and_claims_no_test_score(hopmill, toy, tmp_path, model):
    tables = planted(nodes=450)
    # A rule that only the test nodes show.
    is_marked = (tables.nodes.split == "test") & (tables.nodes.index % 2 == 0)
    tables.nodes.loc[is_marked, ["spend", "label"]] = 6.0, "fraud"
    prepare(hopmill, toy, tables, f"--set=neighbor2seq.label_hops={int(model == 'auto')}")
    unused = {"auto": (), "trees": ("epochs", "hidden", "learning_rate"), "sign": ("rounds",)}
    settings = {key: value for key, value in BRIEF.items() if key not in unused[model]}

    def marked(*options):
        result = hopmill.trainer("fit", "--model", model, *options, settings=settings)
        table = predictions(hopmill, tmp_path / "out.csv")
        return result, table, table.probability[tables.nodes.id[is_marked]].mean()

    (plain, _, before), (result, table, after) = marked(), marked("--refit")
    assert after > before + 0.2
    assert (result["valid"], result["test"], result["test_nodes"]) == (plain["valid"], None, 0)
    assert all(each["test"] is None for each in result.get("baselines", {}).values())
    assert set(table.used_for) == {"train"}
    assert "refitted on all the labels" in hopmill.invoke("trainer", "evaluate").stdout
    assert "refitted" in hopmill.invoke("trainer", "runs").stdout
    hopmill.invoke("trainer", "report", "--output", tmp_path / "page.html")
    assert 'id="test"' not in (tmp_path / "page.html").read_text()
    tables.nodes["age"] += 1e-3
    later = prepare(hopmill, tmp_path / "later", tables, "--like", result["run"])
    assert "is held out" in hopmill.trainer("evaluate", "--bundle", later, status=2)
