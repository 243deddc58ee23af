import sys

import pytest
from hypothesis import HealthCheck, settings

from tests.support.commands import Hopmill
from tests.support.graphs import random_graph

# Importing ogb would otherwise start a thread that looks up its version online.
sys.modules["outdated"] = None

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture
def hopmill(tmp_path):
    return Hopmill(tmp_path / "root")


@pytest.fixture
def subgraphs(tmp_path):
    return Hopmill(tmp_path / "root", stage="ppr")


@pytest.fixture
def graph():
    return random_graph(seed=0)


@pytest.fixture
def raw(graph, tmp_path):
    return graph.write_csv(tmp_path / "toy")
