"""The kernels' weighted forms, against SciPy and against exact sums."""

import math

import numpy as np
import pytest
from scipy import sparse

from pipeline.engine.shared import Workspace
from pipeline.kernels.csr import COLUMN_BITS, MAX_BLOCK_ROWS, MAX_NODES
from pipeline.kernels.sweep import Sweep
from pipeline.kernels.weights import Weights, add_repeats
from pipeline.stages.sorting import sort_entries
from tests.test_kernels import multiply


def weighted_matrix(rng, rows=60, nodes=500):
    is_entry = rng.random((rows, nodes)) < rng.choice([0, 0.01, 0.3, 1], size=(rows, 1))
    matrix = sparse.csr_array(is_entry * rng.lognormal(0, 3, is_entry.shape).astype(np.float32))
    return matrix, Weights(matrix.data, loops=np.ones(rows, np.float32))


@pytest.mark.parametrize("columns", [1, 2, 3, 7, 9, *range(16, 129, 16), 144, 400])
def test_every_slab_width_matches_scipy(columns):
    matrix, weights = weighted_matrix(rng := np.random.default_rng(columns))
    values = rng.random((500, columns), np.float32)
    product = multiply(matrix, values, min(columns, 16), weights=weights)
    np.testing.assert_allclose(product, matrix.astype(float) @ values, rtol=1e-6)


@pytest.mark.parametrize(
    ("columns", "entries", "runs"), [(16, 128, 1), (32, 700, 99), (64, 9999, 7)]
)
def test_a_sweep_gives_the_same_bits(columns, entries, runs):
    matrix, weights = weighted_matrix(rng := np.random.default_rng(columns))
    values = rng.standard_normal((500, columns), np.float32)
    sums = np.full((runs, columns), np.nan, np.float32)
    pairs = np.empty(entries, np.int64), np.empty(entries, np.float32)
    sweep = Sweep(6, *pairs, np.empty(runs + 1, np.int64), sums)
    swept = multiply(matrix, values, 16, sweep=sweep, weights=weights)
    assert swept.tobytes() == multiply(matrix, values, 16, weights=weights).tobytes()
    assert np.isfinite(sums[0]).all()


def added(entries, weights):
    order = entries.argsort(kind="stable")
    add_repeats(entries[order], merged := weights[order], sums := np.zeros(3))
    return merged[: len(set(entries))], sums


@pytest.mark.parametrize(
    ("rows", "nodes"), [(1, 1), (1, 2049), (3, 1024), (5000, 10**6), (MAX_BLOCK_ROWS, MAX_NODES)]
)
def test_weights_are_sorted_with_their_entries(rows, nodes):
    rng = np.random.default_rng(nodes)
    entries = rng.integers(rows, size=9000) << COLUMN_BITS | rng.integers(nodes, size=9000)
    order, weights = entries.argsort(kind="stable"), np.arange(9000, dtype=np.float32)
    found = sort_entries([entries.copy(), weights], rows, nodes, Workspace(), 0)
    np.testing.assert_array_equal(found[0], entries[order])
    np.testing.assert_array_equal(found[1], order)


def test_repeats_add_up_to_their_exact_sum_rounded():
    rng = np.random.default_rng(0)
    entries = rng.integers(2, size=3000) * 2 << COLUMN_BITS | rng.zipf(1.5, 3000) % 200
    weights = (10 ** rng.uniform(-44, 30, 3000) * rng.choice([1, 1, -0.0], 3000)).astype(np.float32)
    merged, sums = added(entries, weights)
    exact = np.float32([math.fsum(weights[entries == each]) for each in np.unique(entries)])
    np.testing.assert_array_equal(merged, exact)
    rows = np.unique(entries) >> COLUMN_BITS
    np.testing.assert_allclose(sums, np.bincount(rows, exact), rtol=1e-14)


def test_the_order_of_repeats_changes_no_bit():
    """These sum to just over halfway between two floats, or in a plain float64 sum to halfway."""
    weights = np.float32([1, 2**-24, *[2**-54] * 8])
    assert np.float32(weights.cumsum(dtype=float)[-1]) == 1
    for shift in range(len(weights)):
        merged, _ = added(np.zeros(len(weights), np.int64), np.roll(weights, shift))
        assert merged.tolist() == [1 + 2**-23]
