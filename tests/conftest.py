import gc
import os
import signal
import sys

import pytest
from hypothesis import HealthCheck, settings

from tests.support.commands import Hopmill
from tests.support.graphs import random_graph
from tests.support.tables import Tables

# The tests run side by side, and small models gain nothing from more threads.
os.environ.setdefault("OMP_NUM_THREADS", "1")

# Importing ogb would otherwise start a thread that looks up its version online.
sys.modules["outdated"] = None

# Started in the background, the tests would hand on to their processes that Ctrl-C is ignored.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """Asked now, as CUDA counts its devices once, and the hook below hides them."""
    import torch

    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("cuda"):
                item.add_marker(pytest.mark.skip(reason="there is no CUDA device"))


def pytest_collection_finish():
    """A repair collects garbage, and need not look through all that torch and the tests import."""
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Unmarked tests compare bits, which only a CPU repeats. A hook also covers shared fixtures."""
    with pytest.MonkeyPatch.context() as patch:
        if not item.get_closest_marker("cuda"):
            patch.setenv("CUDA_VISIBLE_DEVICES", "")
            patch.setattr("torch.cuda.is_available", lambda: False)
        return (yield)


@pytest.fixture(autouse=True)
def no_real_downloads(monkeypatch):
    monkeypatch.setenv("HOPMILL_MIRROR", "http://127.0.0.1:9")


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(monkeypatch):
    """Flushing is much of a toy's time. Real processes still do it, and test_crashes tracks it."""
    monkeypatch.setattr(os, "fsync", lambda _: None)


@pytest.fixture(autouse=True, scope="session")
def few_resamples():
    """The interval would be a third of a toy's training. Gives the number that users get."""
    from trainer.results import quality

    usual, quality.RESAMPLES = quality.RESAMPLES, 10
    return usual


@pytest.fixture
def true_interval(few_resamples, monkeypatch):
    monkeypatch.setattr("trainer.results.quality.RESAMPLES", few_resamples)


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


@pytest.fixture
def ready(hopmill, raw):
    hopmill.run(raw)
    return hopmill


@pytest.fixture
def small_graph():
    return random_graph(seed=0, nodes=40, edges=150, features=3, targets=24)


@pytest.fixture
def tables(small_graph):
    return Tables.of(small_graph)


@pytest.fixture
def toy(tmp_path):
    return tmp_path / "toy"


@pytest.fixture
def refused(hopmill):
    def check(dataset, *parts, settings=None):
        message = hopmill.run(dataset, status=2, settings=settings)
        for part in parts:
            assert part in message
        assert not list(hopmill.root.glob("*/bundles/*"))
        assert not any(
            '"finished": true' in p.read_text() for p in hopmill.root.rglob("build.json")
        )

    return check
