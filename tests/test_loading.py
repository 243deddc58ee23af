"""The ways that hop rows reach the model, against NumPy and against one another."""

import threading
import time

import numpy as np
import pytest
import torch

from hopmill.bundle import Bundle, Mapped, Split
from tests.support.commands import Hopmill
from tests.support.graphs import random_graph
from tests.test_trainer import QUICK, weights_of
from trainer import devices
from trainer.data import hop_files, hop_inputs
from trainer.data.batches import Batch, Buffers, prefetch
from trainer.data.hop_files import HopFiles
from trainer.data.hop_inputs import HopInputs, HopLoader, HopSettings

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder, graph = tmp_path_factory.mktemp("loading"), random_graph(0, 900, 3000, 16, targets=600)
    graph.features *= 10.0 ** np.arange(-16, 16, 2)
    hopmill, raw = Hopmill(folder / "root"), graph.write_binary(folder / "toy")
    chosen = {"neighbor2seq.label_hops": 2, "neighbor2seq.rows": "all", "store.chunk_bytes": "1MB"}
    hopmill.run(raw, settings=chosen)
    hopmill.run(raw, "--variant", "half", settings=chosen | {"neighbor2seq.dtype": "float16"})
    return hopmill


def source(bundle, reused=None, **options):
    files = HopFiles(bundle, range(1, 3), 2, CPU)
    return HopLoader(files, lambda *x: x, HopSettings(**options), reused)


@pytest.fixture
def gathered(monkeypatch):
    """Every row that is read from the files."""
    rows, gather = [], HopFiles.gather
    monkeypatch.setattr(HopFiles, "gather", lambda self, own: rows.extend(own) or gather(self, own))
    return rows


@pytest.mark.parametrize("variant", [None, "half"])
@pytest.mark.parametrize("loading", ["device", "background", "foreground"])
@pytest.mark.parametrize(("seed", "shuffle"), [(None, "rows"), (0, "rows"), (0, "blocks")])
def test_batches_cover_the_rows_once_with_the_files_values(built, variant, loading, seed, shuffle):
    bundle = Bundle(built.bundle(variant=variant))
    train, valid = (bundle.labelled_rows(split) for split in (Split.TRAIN, Split.VALID))
    batches = source(bundle, np.concatenate([train, valid]), loading=loading, shuffle=shuffle)
    rng = None if seed is None else np.random.default_rng(seed)
    found = list(batches(valid, 33, rng))  # All at once, so a buffer reused too soon would show.
    np.testing.assert_array_equal(np.sort(np.concatenate([batch.rows for batch in found])), valid)
    assert {len(batch.rows) for batch in found} == {28, 29}
    for rows, (features, mass, label_hops), labels in found:
        for name, values in (("hop", features), ("label_hop", label_hops)):
            expected = [bundle.hop_reader(f"{name}_{hop}")(rows) for hop in (1, 2)]
            np.testing.assert_array_equal(values, np.stack(expected, axis=1))
        np.testing.assert_array_equal(mass, bundle.array("hop_mass")[rows, 1:3])
        np.testing.assert_array_equal(labels, bundle.array("labels")[rows])


@pytest.mark.parametrize("model", ["sign", "seignn"])
def test_how_batches_are_loaded_changes_no_bit(hopmill, raw, model):
    hopmill.invoke("pipeline", "run", "--dataset", raw, "--set", "neighbor2seq.label_hops=1")
    chosen = QUICK | {"batch_size": 4}
    first, *others = (
        hopmill.trainer("fit", "--model", model, settings=chosen | {"loading": loading})
        for loading in ("device", "background", "foreground")
    )
    for other in others:
        assert other["seeds"] == first["seeds"]
        torch.testing.assert_close(
            weights_of(other["run"]), weights_of(first["run"]), rtol=0, atol=0
        )


def test_only_training_and_validation_rows_are_kept_and_test_rows_are_read_once(
    built, gathered, monkeypatch
):
    bundle = Bundle(built.bundle())
    needed_bytes = 400 * 4 * HopInputs(HopSettings(), bundle.manifest).shape.values

    def reads_by_split(room_bytes):
        gathered.clear()
        monkeypatch.setattr(devices, "CPU_COPY_BYTES", room_bytes)
        built.trainer("fit", "--bundle", bundle.path, settings={"epochs": 9, "hidden": 4})
        counts = np.bincount(gathered, minlength=900)
        return [set(counts[bundle.array("split") == split]) for split in Split]

    # Training rows are also read for their statistics, and as typical ones. Validation rows
    # are read for the final score, the hops' weights and the columns', but not for calibration.
    assert reads_by_split(needed_bytes) == [{0}, {3}, {4}, {1}]
    assert reads_by_split(needed_bytes - 1) == [{0}, {11}, {12}, {1}]


def test_rows_that_exceed_memory_are_shuffled_in_blocks(built, monkeypatch):
    bundle, rows = Bundle(built.bundle()), np.arange(0, 900, 2)
    row_bytes, events = HopFiles(bundle, range(1, 3), 2, CPU).row_bytes, []
    assert "blocks" not in source(bundle, rows, loading="background").description
    monkeypatch.setattr(hop_files, "BLOCK_BYTES", 10 * 64)  # Ten rows.
    monkeypatch.setattr(hop_files, "WINDOW_BYTES", 9 * 10 * row_bytes)  # Nine blocks.
    # They alone would fit, but their pages hold the other rows too.
    monkeypatch.setattr(hop_inputs, "available_memory_bytes", lambda: 800 * row_bytes)
    read_ahead = Mapped.read_ahead

    def noting(self, start, stop):
        events.append(start // 10)
        read_ahead(self, start, stop)

    monkeypatch.setattr(Mapped, "read_ahead", noting)
    batches, orders = source(bundle, rows, loading="foreground"), []
    for seed in (0, 1):
        events.clear()
        spans = {}
        for step, batch in enumerate(batches(rows, 9, np.random.default_rng(seed))):
            assert set(batch.rows // 10) <= set(events)  # Asked for before it is needed.
            assert len(set(batch.rows // 10)) > 2
            assert len(set(events)) <= len(spans) + 3 * 9
            for block in batch.rows // 10:
                spans.setdefault(block, []).append(step)
        assert max(steps[-1] - steps[0] for steps in spans.values()) < 5  # Of 50 steps.
        orders.append(list(spans))
    assert orders[0] != orders[1] != sorted(orders[1])


def test_the_next_batch_is_made_while_this_one_is_in_use():
    second_started = threading.Event()

    def build(plan):
        if plan == 2:
            second_started.set()
        return Batch(plan, (), torch.zeros(1))

    batches = prefetch(iter([1, 2]), build, CPU, threads=1)
    assert next(batches).rows == 1
    assert second_started.wait(30)


def test_batches_come_in_order_and_a_failure_or_an_early_end_leaves_no_thread():
    def build(plan):
        time.sleep(0.002 * (plan % 3))
        return Batch(1 / (20 - plan), (), torch.zeros(1))

    before, found = threading.active_count(), []
    with pytest.raises(ZeroDivisionError):
        found.extend(batch.rows for batch in prefetch(iter(range(30)), build, CPU, threads=4))
    assert found == [1 / (20 - plan) for plan in range(20)]
    next(prefetch(iter(range(30)), build, CPU, threads=4))
    assert threading.active_count() == before


def test_a_buffer_is_used_again_only_once_its_last_view_has_gone():
    buffers, shape = Buffers(CPU), ((4, 100), np.dtype("float32"))
    view = buffers.empty(*shape)[0].numpy()
    address, other = view.ctypes.data, buffers.empty(*shape)
    assert other.data_ptr() != address
    del view
    assert buffers.empty(*shape).data_ptr() == address
