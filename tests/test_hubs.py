"""The budget that a refusal names is enough, even when the graph proves to be a star."""

import re

import numpy as np
import pytest

from tests.support.graphs import random_graph

NODES = 260_000
CHOSEN = {
    "store.chunk_bytes": "256KiB",
    "neighbor2seq.hops": 1,
    "partition.parts": 2,
    "partition.method": "multilevel",
    "ppr.epsilon": 0.01,
}


@pytest.fixture
def star(toy):
    graph = random_graph(0, nodes=NODES, edges=NODES, features=16, targets=9)
    graph.edges = np.stack([np.zeros(NODES, int), np.arange(NODES)], axis=1)
    return graph.write_binary(toy, compressed=False)


@pytest.mark.parametrize("stage", ["neighbor2seq", "ppr"])
def test_a_hub_needs_no_more_than_was_named_and_is_refused_once(hopmill, star, monkeypatch, stage):
    # Beside what ingest and METIS need for any graph, so small a hub would not show.
    hopmill.run(star, "--stage", "ingest", settings=CHOSEN)
    monkeypatch.setattr("pipeline.metis.peak_bytes", lambda *_: 0)

    def run(budget, status):
        options = ["--stage", stage, "--memory", budget, "--workers", 1]
        return hopmill.run(star, *options, settings=CHOSEN, status=status)

    named = re.search(r"works is --memory (\d+)MB\. .* (\d+MB) is enough", run("1MB", status=2))
    again = re.search(r"works is --memory (\d+)MB", run(named[2], status=2))[1]
    assert {path.parent.name for path in hopmill.store().glob("*/build.json")} == {"csr", "ingest"}
    assert int(again) <= int(named[1])
    run(f"{again}MB", status=0)
