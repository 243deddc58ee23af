from types import SimpleNamespace

import numpy as np
import pytest
from scipy import sparse

from pipeline.engine.shared import Workspace
from pipeline.kernels.csr import COLUMN_BITS, compress_entries
from pipeline.kernels.hops import Cells, aligned_zeros, padded_width, propagate
from pipeline.kernels.sweep import Sweep
from pipeline.kernels.weights import UNWEIGHTED
from pipeline.stages.csr import cut_blocks
from pipeline.stages.neighbor2seq.slab import new_sweep
from pipeline.stages.ppr import _csr_arrays


def multiply(matrix, values, lane_columns, index_dtype=np.int32, sweep=None, weights=UNWEIGHTED):
    rows, (nodes, columns) = matrix.shape[0], values.shape
    slab = aligned_zeros(nodes * padded_width(columns)).reshape(nodes, -1)
    slab[:, :columns] = values
    out = np.full((columns // lane_columns, rows, lane_columns), np.nan, np.float32)
    indptr, indices = matrix.indptr.astype(np.int64), matrix.indices.astype(index_dtype)
    cells = Cells(out.reshape(-1), len(out), lane_columns, out[0].size, lane_columns)
    every = np.arange(rows)
    sweep = sweep or new_sweep(*slab.shape, weights is not UNWEIGHTED, Workspace())
    done = propagate(
        indptr, indices, every, False, weights, np.ones(rows), slab, cells, every, sweep
    )
    assert done == rows
    return np.hstack(list(out))


@pytest.mark.parametrize("index_dtype", [np.int32, np.int64])
@pytest.mark.parametrize("columns", [1, 2, 3, 7, 9, *range(16, 129, 16), 144, 400])
def test_every_slab_width_matches_scipy(columns, index_dtype):
    rng = np.random.default_rng(columns)
    dense = rng.random((60, 500)) < rng.choice([0, 0.01, 0.3, 1], size=(60, 1))
    matrix, values = sparse.csr_array(dense.astype(float)), rng.random((500, columns), np.float32)
    product = multiply(matrix, values, min(columns, 16), index_dtype)
    np.testing.assert_allclose(product, matrix @ values, rtol=1e-6)


@pytest.mark.parametrize(
    ("columns", "entries", "runs"), [(16, 128, 1), (32, 700, 99), (64, 9999, 7)]
)
def test_a_sweep_gives_the_same_bits(columns, entries, runs):
    rng = np.random.default_rng(columns)
    dense = rng.random((80, 900)) < rng.choice([0, 0, 0.01, 0.3, 1], size=(80, 1))
    matrix, values = sparse.csr_array(dense), rng.standard_normal((900, columns), np.float32)
    sums = np.full((runs, columns), np.nan, np.float32)
    sweep = Sweep(6, np.empty(entries, np.int64), None, np.empty(runs + 1, np.int64), sums)
    assert (
        multiply(matrix, values, 16, sweep=sweep).tobytes()
        == multiply(matrix, values, 16).tobytes()
    )
    assert np.isfinite(sums[0]).all()


def test_a_hub_of_a_million_neighbours_loses_no_more_than_a_short_row():
    values = np.full((1_000_000, 1), 0.1, np.float32)
    assert abs(values.cumsum(dtype=np.float32)[-1] / 100_000 - 1) > 5e-3  # A plain sum's error.
    hub = sparse.csr_array(np.ones((1, len(values))))
    assert multiply(hub, values, 1)[0, 0] == pytest.approx(100_000, rel=2e-6)


def test_columns_past_32_bits_survive_sorting():
    entries = np.array([2**33 + 5, 2**33 + 5, 2 << COLUMN_BITS | 2**35])
    indptr, indices = np.zeros(5, np.int64), np.zeros(3, np.int64)
    compress_entries(entries, indptr, indices)
    assert indptr.tolist() == [0, 1, 1, 2, 2]
    assert indices[:2].tolist() == [2**33 + 5, 2**35]


def test_blocks_respect_both_limits_and_isolate_a_hub():
    entries = np.array([4, 4, 4, 50, 0, 0, 0, 0, 1])
    assert cut_blocks(entries, most_entries=10, most_bins=3) == [0, 2, 3, 4, 7, 9]


def test_blocks_are_cut_correctly_past_32_bit_offsets():
    assert cut_blocks(np.full(6, 2**29), most_entries=2**30, most_bins=9) == [0, 2, 4, 6]


def test_a_bundles_offsets_pass_32_bits():
    """Three row blocks of 2^30 entries each, of which only the counts exist."""
    indptr = SimpleNamespace(read=lambda _: np.array([0, 2**29, 2**30]))
    indices = SimpleNamespace(layout=SimpleNamespace(dtype="int32"))
    starts = {"row_starts": [0, 2, 4, 6], "entry_starts": [0, 2**30, 2**31, 3 * 2**30]}
    arrays = _csr_arrays(SimpleNamespace(indptr=indptr, indices=indices, **starts))
    offsets = np.concatenate([next(arrays["indptr.npy"].produce(block)) for block in range(3)])
    assert offsets.astype(arrays["indptr.npy"].dtype).tolist() == [
        step * 2**29 for step in range(7)
    ]
    assert arrays["indices.npy"].shape == (3_221_225_472,)
    assert arrays["indices.npy"]._offsets()[-1] == 128 + 4 * 3_221_225_472
