"""What goes by way of the disk, and what stays in memory."""

from types import SimpleNamespace

import pytest

from pipeline.stages import csr
from pipeline.stages.neighbor2seq import chains, step
from pipeline.stages.neighbor2seq.risk import Risk
from tests.support.commands import Hopmill, digests, slabs_of
from tests.support.oracle import assert_bundle_matches
from tests.test_resume import failing_after

ALWAYS = {"store.lost_seconds": 0}


def arrays(hopmill, stage, pattern):
    return sorted(path.name for path in hopmill.store().glob(f"{stage}/{pattern}/"))


def test_with_room_the_rows_go_straight_into_the_bundle(hopmill, graph, raw):
    hopmill.run(raw, settings={"neighbor2seq.rows": "all"})
    assert arrays(hopmill, "neighbor2seq", "*lane*") == arrays(hopmill, "csr", "buckets") == []
    assert_bundle_matches(hopmill.bundle(), graph, rows="all")


@pytest.mark.parametrize("blocks", [1, 3])
def test_a_csr_in_rounds_is_the_one_from_the_disk(hopmill, raw, tmp_path, monkeypatch, blocks):
    stored = Hopmill(tmp_path / "stored", stage="csr")
    expected = stored.run(raw, settings=ALWAYS)["stages"]["csr"]
    assert arrays(stored, "csr", "buckets") == ["buckets"]
    monkeypatch.setattr(csr.Csr, "_round_size", lambda *_: blocks)
    found = hopmill.run(raw, "--stage", "csr")["stages"]["csr"]
    for key in ("entries", "self_loops", "repeated_edges", "max_degree"):
        assert found[key] == expected[key]
    for name in ("csr/indptr", "csr/indices"):
        assert digests(hopmill.store() / name) == digests(stored.store() / name)


def test_a_slow_machine_stores_a_hop_before_a_minute_is_at_stake(hopmill, graph, raw, monkeypatch):
    """Here the clock runs only while the features' hops are computed, 25 s for each."""
    now, computed, multiply = [0.0], set(), step.Step._multiply

    def slowly(self, *arguments):
        if self.propagation.lane_columns > 1 and self.hop not in computed:
            if self.hop == stop_at:
                raise OSError
            computed.add(self.hop)
            now[0] += 25
        multiply(self, *arguments)

    monkeypatch.setattr(chains, "time", SimpleNamespace(monotonic=lambda: now[0]))
    monkeypatch.setattr(step.Step, "_multiply", slowly)
    chosen, stop_at = {"neighbor2seq.hops": 20, "neighbor2seq.operator": "mean"}, 9
    hopmill.run(raw, "--workers", 1, settings=chosen, status=1)
    stored = arrays(hopmill, "neighbor2seq", "*lane0-others")
    assert 2 <= len(stored) <= 4

    computed, stop_at = set(), None
    hopmill.run(raw, "--workers", 1, settings=chosen)
    assert 7 <= min(computed) <= 9
    assert_bundle_matches(hopmill.bundle(), graph, hops=20, operator="mean")


@pytest.mark.parametrize(("stage_seconds", "most_lost"), [(10, 15), (200, 40), (3000, 60)])
def test_a_shorter_stage_risks_less(stage_seconds, most_lost):
    risk = Risk(60, stage_seconds, cores=1, pace=1)
    assert risk.is_too_much(most_lost)
    assert not risk.is_too_much(most_lost - 1)


@pytest.mark.parametrize(
    ("before", "after"), [((3, 2), (1, 1)), ((1, 2), (3, 2)), ((2, 1), (3, 2))]
)
@pytest.mark.parametrize("calls", [14, 22])
def test_an_inductive_run_resumes_with_other_slabs(
    hopmill, raw, tmp_path, monkeypatch, before, after, calls
):
    chosen = {
        "inductive": True,
        "neighbor2seq.dtype": "float16",
        "neighbor2seq.operator": "symmetric",
    }
    (calm := Hopmill(tmp_path / "calm")).run(raw, settings=chosen)
    with slabs_of(*before), monkeypatch.context() as patch:
        patch.setattr(step, "propagate", failing_after(calls, step.propagate, OSError()))
        hopmill.run(raw, settings=chosen | ALWAYS, status=1)
    with slabs_of(*after):
        hopmill.run(raw, settings=chosen)
    assert digests(hopmill.bundle()) == digests(calm.bundle())


def test_the_last_hop_goes_on_from_the_blocks_that_it_has(hopmill, raw, monkeypatch):
    blocks, multiply = [], step.Step._multiply

    def noting(self, block, *arguments):
        if self.hop == 3 and self.propagation.lane_columns > 1:
            blocks.append(block)
            if len(blocks) == 3:
                raise OSError
        multiply(self, block, *arguments)

    monkeypatch.setattr(step.Step, "_multiply", noting)
    for status in (1, 0):
        hopmill.run(raw, "--workers", 1, settings=ALWAYS, status=status)
    assert blocks.count(blocks[0]) == 1


def test_one_repair_brings_back_every_freed_hop(hopmill, graph, raw):
    job = ["run", "--dataset", raw, "--stage", "neighbor2seq", "--set", "neighbor2seq.hops=6"]
    with slabs_of(3):
        hopmill.invoke("pipeline", *job)
        (hopmill.bundle() / "hop_6.npy").unlink()
        assert hopmill.invoke("pipeline", *job).stderr.count("rebuilding scratch") == 1
    assert_bundle_matches(hopmill.bundle(), graph, hops=6)
