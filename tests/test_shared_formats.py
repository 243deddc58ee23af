"""The float16 coding and the table printer, which both programs use."""

import numpy as np
import torch

from hopmill import half
from hopmill.text_tables import table


def test_float16_keeps_values_of_any_size_in_numpy_and_torch():
    rng = np.random.default_rng(0)
    sizes = 10.0 ** np.arange(-20, 21, 10)
    rows = rng.uniform(1, 2, (4, 5)) * sizes * 10.0 ** np.array([[-15], [0], [5], [18]])
    rows = rows.astype(np.float32)
    rows[3, 4] = half.FLOAT32_MAX
    by_column = half.exponents(sizes)
    stored = *half.encode(rows, by_column), by_column
    assert [array.dtype for array in stored] == [np.float16, np.int16, np.int16]
    np.testing.assert_allclose(half.decode(*stored), rows, rtol=2**-8)  # Some are subnormal.
    np.testing.assert_array_equal(
        half.decode(*map(torch.tensor, stored), torch), half.decode(*stored)
    )


def test_a_table_in_a_pipe_keeps_its_text_as_it_is():
    long = "a name " * 50 + "end"
    assert table([["[bold]:smile:", "1"], [long, "22"]], "<>").splitlines() == [
        "[bold]:smile:".ljust(len(long)) + "   1",
        long + "  22",
    ]
