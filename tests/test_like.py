"""`pipeline run --like`, the refusals that lead to it, and stores and runs from Hopmill 0.1."""

import json
import shlex
import shutil

import numpy as np
import pandas as pd
import pytest

from hopmill.bundle import Bundle
from pipeline import api
from tests.support.cluster import running_cluster
from tests.support.commands import Hopmill, digests, ran
from tests.support.tables import by_id, manifest_of
from tests.test_columns import AWKWARD, ORDINARY, export, own_features
from tests.test_fixtures import ARCHIVE, AS_MADE

KINDS = {"amounts": AWKWARD["amounts"], "dates": AWKWARD["dates"], "age": ORDINARY["age"]}
SETTINGS = """
settings:
  ingest: {missing_features: mean}
  neighbor2seq: {operator: mean, hops: 2, label_hops: 0}
"""
QUICK = {"epochs": 1, "hidden": 8}


def run(hopmill, dataset, *options, command="run", status=0):
    """With no stage and no setting but those that are given."""
    arguments = [command, "--dataset", dataset, "--json", *options]
    result = hopmill.invoke("pipeline", *arguments, status=status)
    return result.stderr if status else json.loads(result.stdout)


def week(number, kinds=KINDS):
    """The second has the first one's nodes, and as many new ones with larger values."""
    tables = export(kinds, nodes=200)
    tables.nodes.loc[[3, 199], "age"] = np.nan
    if number == 2:
        new = tables.nodes.assign(id=tables.nodes.id + 200)
        new[list(kinds)] += 20
        tables.nodes = pd.concat([tables.nodes, new])
    return tables


@pytest.fixture(scope="module")
def trained_root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    hopmill, raw = Hopmill(folder / "root"), week(1).write(folder / "first")
    (raw / "dataset.yaml").write_text(SETTINGS)
    run(hopmill, raw, "--stage", "neighbor2seq", "--set", "csr.direction=in")
    hopmill.trainer("fit", "--out", hopmill.root / "first/runs/my run", settings=QUICK)
    hopmill.predict(hopmill.root / "first.csv")
    return hopmill.root


@pytest.fixture
def trained(trained_root, hopmill):
    shutil.copytree(trained_root, hopmill.root)
    return hopmill


def scores(path):
    return pd.read_csv(path).set_index("id").probability.sort_index()


def assert_scores_as_in_the_first_week(hopmill, name="toy", variant=None):
    hopmill.predict(output := hopmill.root / "next.csv", "--bundle", hopmill.bundle(name, variant))
    np.testing.assert_allclose(scores(output)[:200], scores(hopmill.root / "first.csv"), atol=1e-6)


def printed_command(message):
    program, *arguments = shlex.split(message.splitlines()[-1])
    assert (program, arguments[0]) == ("pipeline", "run")
    return arguments


@pytest.mark.parametrize("labels", ["none", "one class"])
def test_the_next_export_gets_the_runs_settings_fills_and_scales(trained, toy, labels):
    expected = own_features(trained.bundle("first"))
    shutil.rmtree(trained.root / "first" / "bundles")  # The run keeps all that is needed.
    tables = week(2)
    nodes = tables.nodes[["age", "id", "dates", "amounts"]].assign(extra=np.nan, more=1.5)
    tables.nodes = nodes if labels == "none" else nodes.assign(label=0)
    report = run(trained, tables.write(toy), "--like", "my run")
    assert list(report["bundles"]) == ["hops"]
    assert "'more', which the run did not have" in report["stages"]["ingest"]["reading"]["left out"]
    pd.testing.assert_frame_equal(own_features(trained.bundle())[:200], expected, check_exact=True)
    assert_scores_as_in_the_first_week(trained)


def test_a_bundle_serves_as_the_run_and_set_goes_over_it(trained, toy):
    chosen = {"neighbor2seq.hops": 1, "ingest.encode": False}
    tables = week(2)
    report = api.run(tables.write(toy), (), chosen, root=trained.root, like=trained.bundle("first"))
    assert report["settings"].items() >= (chosen | {"csr.direction": "in"}).items()
    stored = own_features(trained.bundle())
    np.testing.assert_array_equal(stored.amounts, tables.nodes.amounts.astype(np.float32))
    assert stored.age[3] == pytest.approx(week(1).nodes.query("split == 'train'").age.mean())


def test_a_missing_column_or_run_is_named(trained, toy):
    tables = week(2)
    del tables.nodes["dates"]
    assert "lacks: 'dates'" in run(trained, tables.write(toy), "--like", "my run", status=2)
    assert "trainer runs" in run(trained, toy, "--like", "no-such-run", status=2)


def test_like_is_given_each_time_as_a_setting_is(trained, toy):
    like = ("--like", trained.root / "first/runs/my run")
    assert run(trained, week(2).write(toy), *like, command="plan")["graph"]["features"] == 5
    run(trained, toy, *like)
    assert trained.problems() == {}
    shutil.rmtree(toy)
    assert ran(run(trained, "toy", *like)) == []
    found = run(trained, "toy", command="status")["stages"]["ingest"]
    assert found["state"] == "stale"
    assert any(reason.startswith("--like was") for reason in found["reasons"])


@pytest.mark.parametrize(
    ("chosen", "problem"),
    [
        ({"ingest.missing_features": "mean"}, "other scales for 'amounts', 'dates'"),
        ({"ingest.missing_features": 0, "ingest.edge_counts": True}, "does not know the features"),
    ],
)
def test_a_bundle_that_does_not_suit_is_refused_with_a_command_that_works(
    trained, toy, chosen, problem
):
    tables = week(2)
    tables.edges.loc[len(tables.edges)] = 0, 999
    chosen = chosen | {"ingest.unknown_endpoints": "drop", "store.chunk_bytes": "16MiB"}
    trained.run(tables.write(toy), "--name", "it's next", "--variant", "a-b", settings=chosen)
    bundle = trained.bundle("it's next", "a-b")
    message = trained.predict(toy / "scores.csv", "--bundle", bundle, status=2)
    for part in (problem, "with other numbers in 'age'", "operator is walk, not mean"):
        assert part in message
    assert trained.trainer("evaluate", "--bundle", bundle, status=2) == message
    trained.invoke("pipeline", *printed_command(message))
    assert_scores_as_in_the_first_week(trained, "it's next", "a-b")


def test_ordinary_columns_need_no_like_unless_another_mean_fills_them(hopmill, tmp_path):
    chosen = {"ingest.missing_features": "mean", "store.chunk_bytes": "16MiB"}
    hopmill.run(week(1, ORDINARY).write(tmp_path / "first"), settings=chosen)
    hopmill.trainer("fit", settings=QUICK)
    hopmill.run(export(ORDINARY, 150, seed=1).write(tmp_path / "whole"), settings=chosen)
    hopmill.predict(tmp_path / "scores.csv", "--bundle", hopmill.bundle("whole"))

    hopmill.run(week(2, ORDINARY).write(tmp_path / "gaps"), settings=chosen)
    copy = shutil.copytree(hopmill.bundle("gaps"), tmp_path / "copied")
    message = hopmill.predict(tmp_path / "scores.csv", "--bundle", copy, status=2)
    assert "with other numbers in 'age'" in message
    assert printed_command(message)[1:4] == ["--dataset", "EXPORT", "--like"]


def test_a_clusters_workers_apply_it_and_carry_the_labels(trained, toy, tmp_path):
    pytest.importorskip("distributed")
    with running_cluster(tmp_path / "cluster") as cluster:
        cluster.add_worker()
        cluster.wait_for(1)
        run(trained, week(2).write(toy), "--like", "my run", "--scheduler", cluster.address)
        options = ["--name", "again", "--stage", "ingest", "--set", "ingest.missing_features=mean"]
        run(trained, week(1).write(tmp_path / "again"), *options, "--scheduler", cluster.address)
        tables = week(2)
        del tables.nodes["label"]
        options = ["--like", "my run", "--stage", "ingest", "--scheduler", cluster.address]
        report = run(trained, tables.write(tmp_path / "unlabelled"), *options)
    assert "of 200 nodes, from the run" in report["stages"]["ingest"]["reading"]["carried"]
    assert_scores_as_in_the_first_week(trained)
    fitted = [digests(trained.store(name) / "ingest" / "features") for name in ("again", "first")]
    assert fitted[0] == fitted[1]


@pytest.fixture
def old(hopmill):
    shutil.unpack_archive(ARCHIVE, hopmill.root)
    return hopmill


def ingest_version(hopmill):
    record = json.loads((hopmill.store("tiny") / "ingest" / "build.json").read_text())["content"]
    return record["identity"]["format_version"], record["identity"]["settings"].get("ingest.encode")


@pytest.mark.parametrize("harm", ["freed edges", "damage", "another setting"])
def test_a_released_ingest_that_needs_work_is_made_again_as_it_was(old, harm):
    expected, chosen = digests(old.bundle("tiny")), AS_MADE
    if harm == "freed edges":
        old.invoke("pipeline", "clean", "--dataset", "tiny")
        assert ran(old.run("tiny", settings=AS_MADE)) == []
        old.run("tiny", "--variant", "in", settings=AS_MADE | {"csr.direction": "in"})
    elif harm == "damage":
        (old.store("tiny") / "ingest" / "features" / "0.0").write_bytes(b"")
        assert old.problems("tiny")
    else:
        chosen = AS_MADE | {"ingest.unknown_endpoints": "drop"}
    assert set(ran(old.run("tiny", settings=chosen))) <= {"ingest"}
    assert ingest_version(old) == (3, False)
    assert digests(old.bundle("tiny")) == expected
    assert old.problems("tiny") == {}
    assert ran(old.run("tiny", settings=chosen)) == []


def test_a_released_store_is_encoded_once_its_files_change_or_the_user_asks(old):
    def is_encoded(**chosen):
        return old.run("tiny", settings=AS_MADE | chosen)["settings"]["ingest.encode"]

    assert not is_encoded()
    assert ingest_version(old) == (1, None)
    asked = old.pipeline("status", "tiny", settings=AS_MADE | {"ingest.encode": True})
    assert "ingest.encode was not set, now true" in asked["stages"]["ingest"]["reasons"]
    assert not is_encoded(**{"ingest.seed": 1})
    with (old.root / "tiny" / "raw" / "edges.csv").open("a") as file:
        file.write("\n")
    assert is_encoded()


@pytest.mark.parametrize(("model", "kind"), [("conv", "hops"), ("seignn", "subgraphs")])
def test_a_released_run_is_read_from_its_bundle(old, toy, model, kind):
    shutil.copytree(old.root / "tiny" / "raw", toy)
    bundle = run(old, toy, "--like", model)["bundles"][kind]
    old.predict(toy / "scores.csv", model, "--bundle", bundle)
    then, now = (pd.read_csv(path) for path in (old.root / f"{model}.csv", toy / "scores.csv"))
    assert manifest_of(old.root / "toy" / "bundles" / kind)["settings"]["ingest.encode"] is False
    if model == "conv":
        np.testing.assert_allclose(now.probability, then.probability, atol=1e-5)


def test_a_released_run_whose_bundle_was_replaced_is_saved_by_its_checkpoint(old, tmp_path):
    old.run("tiny", settings=AS_MADE | {"neighbor2seq.operator": "mean"})
    assert "has been rebuilt" in run(old, "tiny", "--like", "conv", status=2)
    arguments = (tmp_path / "scores.csv", "conv", "--bundle", old.bundle("tiny"))
    old.invoke("pipeline", *printed_command(old.predict(*arguments, status=2)))
    old.predict(*arguments)
    then, now = pd.read_csv(old.root / "conv.csv"), pd.read_csv(tmp_path / "scores.csv")
    np.testing.assert_allclose(now.probability, then.probability, atol=1e-5)


def test_mean_fills_that_a_released_bundle_did_not_record_are_worked_out(hopmill, tmp_path, toy):
    kinds = {"age": ORDINARY["age"]}
    chosen = {"ingest.missing_features": "mean", "store.chunk_bytes": "16MiB"}
    hopmill.run(
        week(1, kinds).write(tmp_path / "first"), settings=chosen | {"ingest.encode": False}
    )
    manifest = Bundle(hopmill.bundle("first")).manifest
    as_released = manifest.model_copy(update={"columns": None, "filled_features": None})
    (hopmill.bundle("first") / "manifest.json").write_text(as_released.sealed())
    hopmill.trainer("fit", "--out", tmp_path / "run", settings=QUICK)
    (tmp_path / "run" / "preparation.json").unlink()
    hopmill.predict(hopmill.root / "first.csv")

    hopmill.run(week(2, kinds).write(toy), settings=chosen)
    message = hopmill.predict(toy / "scores.csv", "--bundle", hopmill.bundle(), status=2)
    hopmill.invoke("pipeline", *printed_command(message))
    mean = week(1, kinds).nodes.query("split == 'train'").age.mean()
    assert by_id(hopmill.bundle(), "hop_0").iloc[3, 0] == pytest.approx(mean)
    assert_scores_as_in_the_first_week(hopmill)
