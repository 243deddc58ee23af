"""`trainer tune`, and the recipes."""

import json
import shlex
import time
from pathlib import Path

import numpy as np
import pytest
import yaml

from pipeline.catalog import KNOWN_DATASETS
from pipeline.config import load_config
from tests.support.commands import Hopmill
from tests.support.graphs import random_graph
from tests.support.planted import briefly
from tests.test_resume import failing_after
from tests.test_trainer import QUICK
from trainer.experiments import recipes
from trainer.experiments.tune import next_settings
from trainer.runs.folder import Run
from trainer.settings import Range
from trainer.training.catalog import MODELS
from trainer.training.loop import Loop


def trials_of(result):
    trials = json.loads(Path(result["config"]).with_name("trials.json").read_text())["trials"]
    return [trial | {"seconds": None} for trial in trials]


@pytest.fixture(scope="module")
def both_bundles(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tune")
    hopmill, raw = Hopmill(folder / "root"), random_graph(seed=0).write_csv(folder / "toy")
    hopmill.invoke("pipeline", "run", "--dataset", raw, "--set", "neighbor2seq.label_hops=2")
    return hopmill


@pytest.mark.parametrize("model", MODELS)
def test_fit_repeats_the_best_trial_from_its_settings_file(both_bundles, model):
    hopmill = both_bundles
    plain = hopmill.trainer("fit", "--model", model, settings=briefly(model, 2))
    result = hopmill.trainer("tune", "--model", model, "--trials", 4, settings=briefly(model, 2))

    def uncalibrated_loss(run):
        (seed,) = run["seeds"]
        kept = Run(Path(run["run"])).history(0)[seed["best_epoch"] - 1]
        return (run if "members" in run else kept)["valid_loss"]

    trials = trials_of(result)
    assert len({json.dumps(trial["settings"]) for trial in trials}) == result["trials"] == 4
    assert (trials[0]["valid"], trials[0]["valid_loss"]) == (
        plain["valid"],
        uncalibrated_loss(plain),
    )
    assert result["valid"] == max(trial["valid"] for trial in trials)
    fitted = hopmill.trainer(*shlex.split(result["command"])[1:])
    assert fitted["model"] == model
    assert uncalibrated_loss(fitted) == trials[result["best_trial"] - 1]["valid_loss"]


def test_given_settings_stay_fixed_and_test_nodes_have_no_say(ready, graph, raw):
    first = ready.trainer("tune", "--trials", 3, settings=QUICK | {"hops": 0})
    assert not {"hidden", "hops"} & first["settings"].keys()
    assert yaml.safe_load(Path(first["config"]).read_text())["hidden"] == 16
    graph.labels[graph.splits["test"]] = (graph.labels[graph.splits["test"]] + 1) % 3
    graph.features[graph.splits["test"]] = 7
    ready.run(graph.write_csv(raw))
    second = ready.trainer("tune", "--trials", 3, settings=QUICK | {"hops": 0})
    assert second["config"] != first["config"]
    assert trials_of(second) == trials_of(first)


def test_a_stopped_search_goes_on_as_if_it_had_not_been(ready, tmp_path, monkeypatch):
    expected = ready.trainer("tune", "--trials", 8, "--out", tmp_path / "whole", settings=QUICK)
    ready.trainer("tune", "--trials", 2, settings=QUICK)
    with monkeypatch.context() as patch:  # In the third epoch of the seventh trial.
        patch.setattr(Loop, "_validate", failing_after(18, Loop._validate, KeyboardInterrupt()))
        ready.trainer("tune", "--trials", 8, settings=QUICK, status=1)
    with monkeypatch.context() as patch:
        patch.setattr(Loop, "_validate", failing_after(6, Loop._validate, OSError()))
        result = ready.trainer("tune", "--trials", 8, settings=QUICK)
    assert trials_of(result) == trials_of(expected)
    assert not list(Path(result["config"]).parent.glob("*.pt"))
    other = ready.trainer("tune", "--out", tmp_path / "whole", settings={"epochs": 5}, status=2)
    assert "epochs was 4, and is now 5" in other


def test_a_search_is_found_again_whatever_its_folder_is_named(ready):
    first = Path(ready.trainer("tune", "--trials", 1, settings=QUICK)["config"]).parent
    renamed = first.rename(first.with_name("conv-renamed"))
    assert Path(ready.trainer("tune", "--trials", 1, settings=QUICK)["config"]).parent == renamed


def test_a_new_search_does_not_take_up_anothers_saved_trial(ready, tmp_path, monkeypatch):
    command = ["tune", "--trials", 1, "--out", tmp_path / "search"]
    with monkeypatch.context() as patch:
        patch.setattr(Loop, "_validate", failing_after(3, Loop._validate, KeyboardInterrupt()))
        ready.trainer(*command, settings=QUICK, status=1)
    (tmp_path / "search" / "trials.json").unlink()
    assert trials_of(ready.trainer(*command, settings=QUICK | {"epochs": 2}))[0]["epochs"] == 2


def test_minutes_end_it_within_a_step(ready, monkeypatch):
    steps, step = [], Loop._step
    monkeypatch.setattr(Loop, "_step", lambda *a, **k: steps.append(1) or step(*a, **k))
    monkeypatch.setattr(time, "monotonic", lambda: 60.0 * len(steps))  # A minute a step.
    assert "No trial has ended" in ready.trainer("tune", "--minutes", 3, settings=QUICK, status=1)
    assert len(steps) == 3
    assert ready.trainer("tune", "--minutes", 7, settings=QUICK)["trials"] == 2
    assert len(steps) == 10


def test_a_trial_that_diverges_does_not_end_the_search(ready, monkeypatch):
    tried = iter([{"learning_rate": 1e30}, {"learning_rate": 0.01}])
    monkeypatch.setattr("trainer.experiments.tune.next_settings", lambda *_: next(tried))
    trials = trials_of(ready.trainer("tune", "--trials", 3, settings=QUICK))
    assert ["no longer finite" in (trial["failure"] or "") for trial in trials] == [0, 1, 0]


def test_the_search_closes_in_on_a_peak():
    space = {"rate": Range(1e-4, 1.0, is_log=True), "layers": Range(1, 9), "kind": ("a", "b")}
    finished = [({"rate": 5.0, "layers": 1, "kind": "c"}, -9.0)]  # Partly outside the space.

    def score(tried):
        return -abs(np.log10(tried["rate"]) + 1) - abs(tried["layers"] - 7) / 2

    for _ in range(40):
        finished.append((tried := next_settings(space, finished, seed=0), score(tried)))
    at_random = [score(next_settings(space, [], seed)) for seed in range(100)]
    assert np.mean([found for _, found in finished[-20:]]) > np.mean(at_random) + 0.5


@pytest.mark.parametrize("recipe", recipes.every_recipe().values(), ids=lambda recipe: recipe.name)
def test_each_recipe_is_valid_and_names_known_datasets(recipe):
    for model, own in recipe.models.items():
        assert MODELS[model].settings_type(**recipe.settings, **own).batch_size == own["batch_size"]
        for dataset in recipe.datasets:
            assert dataset in KNOWN_DATASETS
            assert recipes.default_for(dataset, model) is recipe
            made_with = load_config(dataset, None, []).values
            unmet = {key for key, value in recipe.expects.items() if made_with[key] != value}
            assert unmet == ({"csr.direction"} if dataset == "ogbn-papers100M" else set())


def test_a_known_dataset_gets_its_recipe_and_the_command_for_its_bundle(hopmill, graph, tmp_path):
    raw = graph.write_binary(tmp_path / "ogbn-papers100M")
    hopmill.run(raw, "--name", "my papers", settings={"neighbor2seq.hops": 4})
    quick = ["--set", "epochs=1", "--set", "hidden=8"]

    def fit(*options):
        result = hopmill.invoke("trainer", *options, *quick, "--json")
        run = Path(json.loads(result.stdout)["run"])
        return result.stderr, json.loads((run / "settings.json").read_text())

    said, record = fit("fit")
    assert "expects csr.direction=out, and" in said
    chosen = [record["settings"][key] for key in ("batch_size", "hops", "hidden")]
    assert (record["recipe"], chosen) == ("neighbor2seq-papers100M", [12288, 3, 8])
    for options in (["--recipe", "none"], ["--model", "sign"]):
        assert fit("fit", *options)[1]["settings"]["batch_size"] == 64

    refusal = hopmill.trainer("fit", "--recipe", "neighbor2seq-papers100M", status=2)
    make, train = (shlex.split(line) for line in refusal.splitlines() if line.startswith("  "))
    assert shlex.join(make) in said
    made = json.loads(hopmill.invoke(*make, "--json").stdout)["settings"]
    assert (made["csr.direction"], made["neighbor2seq.hops"]) == ("out", 3)
    assert made["store.chunk_bytes"] == 2048  # The user's own settings are carried over.
    said, record = fit(*train[1:])
    assert "expects" not in said
    assert record["bundle"].endswith("hops-neighbor2seq-papers100M")


def test_ones_own_tables_get_no_recipe_for_their_folders_name(hopmill, tables, tmp_path):
    hopmill.run(tables.write(tmp_path / "reddit"))
    assert "recipe" not in hopmill.invoke("trainer", "fit", "--set", "epochs=1").stderr
