"""What the hops reuse, where their scratch goes, and their float16 form."""

import os
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from hopmill import half
from hopmill.bundle import Bundle
from pipeline import metis
from pipeline.engine import direct
from pipeline.stages.neighbor2seq import step
from tests.support.commands import BOTH_BUNDLES, Hopmill, bundle_digests, digests, ran, slabs_of
from tests.support.graphs import flip_byte
from tests.support.oracle import assert_bundle_matches
from tests.test_resume import failing_after

FREE_ALL = {"store.keep_bytes": 0}
OFFSETS = st.sampled_from([0, 4096]) | st.integers(0, 9000)
HALF = {"neighbor2seq.dtype": "float16"}


@pytest.mark.parametrize("mode", [{}, HALF, {"inductive": True}])
def test_fewer_hops_and_other_labels_compute_nothing(
    hopmill, graph, raw, tmp_path, mode, monkeypatch
):
    hopmill.run(raw, settings=FREE_ALL | mode)
    fewer, fresh = mode | {"neighbor2seq.hops": 2}, Hopmill(tmp_path / "fresh")
    with monkeypatch.context() as patch:
        patch.setattr(step, "propagate", None)
        hopmill.run(raw, "--variant", "short", settings=fewer)
        graph.labels = (graph.labels + 1) % 3
        hopmill.run(graph.write_csv(raw), settings=fewer)
    assert (
        hopmill.bundle()
        .joinpath("hop_2.npy")
        .samefile(hopmill.bundle(variant="short") / "hop_2.npy")
    )
    fresh.run(raw, settings=fewer)
    assert digests(hopmill.bundle()) == digests(fresh.bundle())


def test_other_features_keep_the_label_hops(hopmill, graph, raw, tmp_path):
    chosen, fresh = FREE_ALL | {"neighbor2seq.label_hops": 2}, Hopmill(tmp_path / "fresh")
    hopmill.run(raw, settings=chosen)
    graph.features += 1
    hopmill.run(graph.write_csv(raw), settings=chosen | {"neighbor2seq.label_hops": 1})
    assert not any(hopmill.store().glob("neighbor2seq/receipts/labels-*"))
    fresh.run(raw, settings=chosen | {"neighbor2seq.label_hops": 1})
    assert digests(hopmill.bundle()) == digests(fresh.bundle())


def test_more_hops_reuse_ingest_and_csr(hopmill, graph, raw):
    hopmill.run(raw, settings=FREE_ALL)
    assert ran(hopmill.run(raw, settings={"neighbor2seq.hops": 4})) == ["neighbor2seq"]
    assert_bundle_matches(hopmill.bundle(), graph, hops=4)


def test_hops_are_not_taken_from_a_damaged_bundle_or_for_other_targets(hopmill, graph, raw):
    hopmill.run(raw)
    flip_byte(hopmill.bundle() / "hop_1.npy", -1)
    hopmill.run(raw, "--variant", "short", settings={"neighbor2seq.hops": 2})
    assert_bundle_matches(hopmill.bundle(variant="short"), graph, hops=2)
    graph.splits["test"] = np.flatnonzero(graph.split_codes == 0)[:10]
    hopmill.run(graph.write_csv(raw), settings={"neighbor2seq.hops": 1})
    assert_bundle_matches(hopmill.bundle(), graph, hops=1)


@pytest.mark.parametrize("then", ["kept", "lost", "elsewhere", "not given"])
@pytest.mark.parametrize("renames", [60, 90, 230])
def test_scratch_may_be_lost(hopmill, raw, tmp_path, monkeypatch, renames, then):
    calm, scratch = Hopmill(tmp_path / "calm"), tmp_path / "node"
    calm.run(raw, *BOTH_BUNDLES)
    options = [*BOTH_BUNDLES, "--scratch", scratch, "--workers", 1]
    with monkeypatch.context() as patch, slabs_of(2):
        patch.setattr(os, "replace", failing_after(renames, os.replace, OSError()))
        hopmill.run(raw, *options, settings={"store.lost_seconds": 0}, status=1)
    in_store = {path.parent.name for path in hopmill.store().glob("*/*/[0-9]*")}
    assert in_store <= {"features", "labels", "split", "indptr", "indices"}
    assert any(scratch.glob("*/*/*/[0-9]*"))

    if then == "lost":
        shutil.rmtree(scratch)
    place = {"elsewhere": ["--scratch", tmp_path / "other"], "not given": []}
    hopmill.run(raw, *BOTH_BUNDLES, *place.get(then, ["--scratch", scratch]))
    assert bundle_digests(hopmill) == bundle_digests(calm)
    assert hopmill.problems() == {}
    assert then in place or not any(scratch.iterdir())


@pytest.mark.parametrize("operator", ["walk", "symmetric"])
def test_float16_halves_the_bundle_and_keeps_every_columns_precision(hopmill, graph, toy, operator):
    graph.features = np.abs(graph.features) * np.float32(10) ** np.linspace(-12, 20, 40, dtype="f4")
    chosen = {"neighbor2seq.operator": operator, "neighbor2seq.hops": 6, "neighbor2seq.rows": "all"}
    hopmill.run(raw := graph.write_binary(toy), settings=chosen)
    hopmill.run(raw, "--variant", "half", settings=chosen | HALF)
    full, halved = Bundle(hopmill.bundle()), Bundle(hopmill.bundle(variant="half"))
    for hop in range(1, 7):
        assert 2 * halved.array(f"hop_{hop}").nbytes == full.array(f"hop_{hop}").nbytes
        found = halved.hop_reader(f"hop_{hop}")(np.arange(120))
        np.testing.assert_allclose(found, full.array(f"hop_{hop}"), rtol=2**-11)
    assert hopmill.problems() == {}
    scores = [
        hopmill.trainer("fit", *variant, settings={"epochs": 2})["valid_loss"]
        for variant in ([], ["--variant", "half"])
    ]
    assert scores[0] == pytest.approx(scores[1], rel=1e-2)


def test_an_outlier_does_not_cost_its_column_its_precision(hopmill, graph, toy):
    graph.features[:, 0] *= 1e-3
    graph.features[0, 0] = 1e12
    hopmill.run(graph.write_binary(toy), settings=HALF | {"neighbor2seq.rows": "all"})
    found = Bundle(hopmill.bundle()).hop_reader("hop_0")(np.arange(120))
    np.testing.assert_allclose(found[:, 0], graph.features[:, 0], rtol=2**-11)


def test_a_forgotten_number_of_hops_and_a_stop_cost_nothing(hopmill, graph, raw, monkeypatch):
    hopmill.run(raw, settings=FREE_ALL | {"neighbor2seq.hops": 5})
    with monkeypatch.context() as patch:
        patch.setattr(metis, "part_graph", failing_after(0, None, OSError()))
        hopmill.run(raw, *BOTH_BUNDLES, settings=FREE_ALL, status=1)
    monkeypatch.setattr(step, "propagate", None)
    hopmill.run(raw, settings=FREE_ALL | {"neighbor2seq.hops": 5})
    assert_bundle_matches(hopmill.bundle(), graph, hops=5)


def test_ordinary_float16_values_need_no_scaling(hopmill, raw):
    hopmill.run(raw, settings=HALF | {"neighbor2seq.operator": "mean"})
    assert not any(np.load(path).any() for path in hopmill.bundle().glob("*exponent.npy"))


@given(
    arrays("f4", (4, 3), elements=st.floats(width=32, allow_nan=False, allow_infinity=False)),
    arrays("i2", 3, elements=st.integers(-148, 113)),
)
def test_no_float32_overflows_as_float16(values, by_column):
    stored, by_row = half.encode(values, by_column)
    assert np.isfinite(stored).all()
    scaled = np.ldexp(values.astype(float), -by_column)
    errors = np.abs(np.ldexp(stored.astype(float), by_row[:, None]) - scaled)
    assert (errors <= 2**-11 * np.abs(scaled).max(axis=1, keepdims=True)).all()


@settings(max_examples=60)
@given(OFFSETS, st.lists(st.integers(0, 20_000), max_size=4), OFFSETS)
def test_direct_transfers_at_any_offset_and_size(tmp_path_factory, offset, sizes, skip):
    path, rng = tmp_path_factory.mktemp("direct") / "file", np.random.default_rng(0)
    path.write_bytes(before := rng.bytes(30_000))
    pieces = [direct.aligned_empty(size + 1, np.uint8)[size % 2 :][:size] for size in sizes]
    for piece in pieces:
        piece[:] = rng.integers(256, size=len(piece))
    with pytest.MonkeyPatch.context() as patch:
        if not direct._time_disk(path.parent):
            pytest.skip("this file system has no direct transfers")
        patch.setattr(direct, "_bypasses", lambda *_: True)
        patch.setattr(direct, "BUFFER_BYTES", 8192)
        direct.write_at(path, offset, sum(sizes), pieces)
        expected = before[:offset] + b"".join(pieces) + before[offset + sum(sizes) :]
        assert path.read_bytes() == expected
        assert direct.read_at(
            path, skip, out := direct.aligned_empty(len(expected) - skip, np.uint8)
        )
        assert out.tobytes() == expected[skip:]
        assert not direct.read_at(path, skip + 1, out)
