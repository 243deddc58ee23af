"""stages.yaml, its overlays, and `plan`."""

import json

import pytest

from pipeline.config import STAGES_FILE, load_config


@pytest.mark.parametrize(
    "text",
    [
        "neighbor2seq: {hops: 5, operator: mean}",
        "neighbor2seq.hops: 5\nneighbor2seq.operator: mean",
        "stages: {neighbor2seq: {settings: {hops: 5, operator: mean}}}",
        "datasets: {ogbn-products: {neighbor2seq: {hops: 5}}, other: {neighbor2seq: {hops: 9}}}\n"
        "neighbor2seq: {hops: 4, operator: mean}",
    ],
)
def test_set_overlays_config_which_overlays_the_defaults(hopmill, tmp_path, text):
    (config := tmp_path / "mine.yaml").write_text(text)
    chosen = {"neighbor2seq.operator": "symmetric"}
    found = hopmill.pipeline("status", "ogbn-products", "--config", config, settings=chosen)
    names = ("hops", "operator", "self_loops")
    assert [found["settings"][f"neighbor2seq.{name}"] for name in names] == [5, "symmetric", True]


def test_a_misspelt_key_is_an_error_even_under_another_dataset(hopmill, tmp_path):
    (config := tmp_path / "mine.yaml").write_text("datasets: {other: {csr: {directoin: in}}}")
    assert "csr.direction?" in hopmill.run("synthetic:demo", "--config", config, status=2)


def test_every_setting_is_listed_with_its_default_and_a_description(hopmill):
    listed = json.loads(hopmill.invoke("pipeline", "settings", "--json").stdout)["settings"]
    assert {row["name"]: row["default"] for row in listed} == load_config("toy", None, []).values
    assert all(row["description"] for row in listed)
    assert "its own neighbour" in hopmill.invoke("pipeline", "settings").stdout


def test_a_copy_of_stages_yaml_is_a_valid_config():
    assert load_config("ogbn-products", STAGES_FILE, []) == load_config("ogbn-products", None, [])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--set", "neighbor2seq.hop=2"], "Did you mean neighbor2seq.hops?"),
        (["--set", "direction=in"], "Did you mean csr.direction?"),
        (["--set", "neighbor2seq.operator=sum"], "'walk', 'symmetric' or 'mean'"),
        (["--set", "neighbor2seq.hops=-1", "--stage", "ingest"], "neighbor2seq.hops cannot be"),
        (["--set", "hops"], "KEY=VALUE"),
        (["--stage", "neighbour2seq"], "Did you mean neighbor2seq?"),
        (["--stage", "neighbor2seq_train"], "Unknown stage"),
        (["--stage", "ingest_undirected"], "Unknown stage"),
        (["--memory", "lots"], "such as 8GB"),
        (["--variant", "../up"], "--variant"),
        (["--name", ".."], "--name"),
    ],
)
def test_bad_usage_is_explained(hopmill, options, message):
    assert message in hopmill.run("synthetic:demo", *options, status=2)
    assert not hopmill.root.exists()


@pytest.mark.parametrize(("size", "expected"), [("2GB", 2 * 10**9), ("1.5GiB", 3 * 2**29)])
def test_sizes(hopmill, raw, size, expected):
    assert hopmill.pipeline("plan", raw, "--memory", size)["memory_budget_bytes"] == expected
