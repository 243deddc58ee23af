"""examples/degrees.py and two lines of stages.yaml make a stage, which every command then knows."""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import zarr

import pipeline.stages
from pipeline import config
from pipeline.engine.builds import Build
from pipeline.engine.phases import Plan
from pipeline.stages.csr import Csr
from pipeline.stages.stored_csr import StoredCsr
from tests.support.cluster import running_cluster
from tests.support.commands import Hopmill, digests, ran
from tests.support.graphs import flip_byte, random_graph
from tests.support.oracle import adjacency
from tests.test_resume import failing_after

CHECKOUT = Path(__file__).parents[1]
EXAMPLES = str(CHECKOUT / "examples")
ENTRY = "  degrees:\n    needs: [ingest, csr]\n"


@pytest.fixture
def hopmill(tmp_path, monkeypatch):
    """As if the file were in pipeline/stages, and the entry in stages.yaml."""
    text = config.STAGES_FILE.read_text().replace("\nstages:\n", f"\nstages:\n{ENTRY}")
    (tmp_path / "stages.yaml").write_text(text)
    monkeypatch.setattr(config, "STAGES_FILE", tmp_path / "stages.yaml")
    monkeypatch.setattr(pipeline.stages, "__path__", [*pipeline.stages.__path__, EXAMPLES])
    yield Hopmill(tmp_path / "root", stage="degrees")
    sys.modules.pop("pipeline.stages.degrees", None)


@pytest.fixture
def graph():
    return random_graph(0, nodes=300, edges=500)


def stored_degrees(hopmill, name="degrees", csr="csr"):
    sizes = np.diff(StoredCsr.of(Build.open(hopmill.store() / csr)).row_starts)
    blocks = zarr.open_array(hopmill.store() / name / "degrees")[:].reshape(len(sizes), -1)
    return np.concatenate([block[:size] for block, size in zip(blocks, sizes, strict=True)])


def degrees_of(matrix):
    return np.diff(matrix.tocsr().indptr)


def test_the_docs_show_the_whole_stage():
    source = (CHECKOUT / "examples" / "degrees.py").read_text()
    page = (CHECKOUT / "docs" / "design.md").read_text()
    assert source[source.index("class NodeDegrees") :] in page
    assert ENTRY in page


def test_it_is_planned_run_verified_repaired_and_cleaned(hopmill, graph, raw):
    assert hopmill.pipeline("plan", raw)["stages"]["degrees"]["units_total"] > 1
    hopmill.run(raw, "--stage", "csr")
    planned = hopmill.pipeline("plan", raw)["stages"]["degrees"]
    report, expected = (
        hopmill.run(raw)["stages"]["degrees"],
        degrees_of(adjacency(graph, "undirected")),
    )
    np.testing.assert_array_equal(stored_degrees(hopmill), expected)
    assert report["isolated_nodes"] == np.count_nonzero(expected == 0) > 0
    assert planned["units_total"] == report["units_run"]
    assert planned["peak_disk_bytes"] >= 8 * graph.nodes

    flip_byte(hopmill.store() / "degrees/degrees/1", 0)
    assert hopmill.problems() == {"store/degrees/degrees/1": "damaged"}
    assert hopmill.run(raw)["stages"]["degrees"]["units_run"] == 1
    assert hopmill.states(raw, settings={"csr.direction": "in"})["degrees"] == "stale"
    assert hopmill.clean()["removed"] == []
    np.testing.assert_array_equal(stored_degrees(hopmill), expected)
    assert hopmill.clean("--stage", "degrees")["removed"] == ["degrees"]
    assert ran(hopmill.run(raw)) == ["degrees"]


def test_it_resumes(hopmill, graph, raw, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(StoredCsr, "degrees", failing_after(3, StoredCsr.degrees, OSError()))
        hopmill.run(raw, "--workers", 1, status=1)
    status = hopmill.pipeline("status", raw)["stages"]["degrees"]
    assert (status["state"], status["units_done"]) == ("partial", 3)
    report = hopmill.run(raw)["stages"]["degrees"]
    assert (report["units_reused"], report["units_run"]) == (3, status["units_total"] - 3)
    np.testing.assert_array_equal(
        stored_degrees(hopmill), degrees_of(adjacency(graph, "undirected"))
    )


def test_in_inductive_mode_it_also_runs_on_the_training_graph(hopmill, graph, raw):
    hopmill.run(raw, settings={"inductive": True})
    train = np.sort(graph.splits["train"])
    expected = degrees_of(adjacency(graph, "undirected").tocsr()[train][:, train])
    np.testing.assert_array_equal(stored_degrees(hopmill, "degrees_train", "csr_train"), expected)


def test_it_runs_on_a_cluster(hopmill, raw, tmp_path):
    (threads := Hopmill(tmp_path / "threads", "degrees")).run(raw)
    with running_cluster(tmp_path / "cluster") as cluster:
        installed = f"import pipeline.stages; pipeline.stages.__path__.append({EXAMPLES!r})"
        cluster.add_worker("--preload", installed)
        hopmill.run(raw, "--scheduler", cluster.address)
    assert digests(hopmill.store() / "degrees") == digests(threads.store() / "degrees")


def test_scratch_that_is_freed_too_early_is_an_error_and_not_a_loop(hopmill, raw, monkeypatch):
    plan = Csr.plan

    def hasty(*arguments):
        for phase in (planned := Plan(plan(*arguments))):
            yield replace(phase, frees=phase.writes)
        return planned.value

    monkeypatch.setattr(Csr, "plan", hasty)
    assert "csr/counts is always freed before it is read" in hopmill.run(raw, status=1)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda phase: [phase, phase], "a name of its own"),
        (lambda phase: [replace(phase, writes=[])], "under `writes`"),
        (lambda phase: [replace(phase, work=phase.work[1:])], "lack chunks of 'degrees'"),
    ],
)
def test_a_mistake_in_a_plan_never_finishes(hopmill, raw, monkeypatch, mistake, message):
    from pipeline.stages.degrees import Degrees

    def mistaken(*arguments):
        for phase in (planned := Plan(plan(*arguments))):
            yield from mistake(phase)
        return planned.value

    plan = Degrees.plan
    monkeypatch.setattr(Degrees, "plan", mistaken)
    with pytest.raises(AssertionError, match=message):
        hopmill.run(raw)
    assert hopmill.states(raw)["degrees"] != "done"


def test_a_misspelt_output_is_refused(hopmill, raw, monkeypatch):
    monkeypatch.setattr(Csr, "depends_on", ["edge"])
    assert "Did you mean edges?" in hopmill.run(raw, status=2)
