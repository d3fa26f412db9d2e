"""A row that `neuronxcc.nki` broadcasts across partitions, against NumPy."""

import ml_dtypes
import neuronxcc.nki as nki
import neuronxcc.nki.isa as nisa
import neuronxcc.nki.language as nl
import numpy as np
import pytest

random = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("dtype", "op", "by_matmul"),
    [
        (np.float32, np.multiply, True),
        (ml_dtypes.bfloat16, np.subtract, True),
        (np.float32, np.add, False),
        (np.int32, np.multiply, False),
    ],
)
@pytest.mark.parametrize("target", ["trn1", "trn2"])
def test_a_row_is_combined_with_each_partition(dtype, op, by_matmul, target):
    @nki.jit(platform_target=target)
    def kernel(x, row):
        y = nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm)
        nl.store(y, nisa.tensor_tensor(nl.load(row).broadcast_to(x.shape), nl.load(x), op))
        return y

    x = (100 * random.standard_normal((100, 700))).astype(dtype)
    row = (100 * random.standard_normal((1, 700))).astype(dtype)
    if op is not np.multiply:
        row[0, 5] = -np.inf
    np.testing.assert_array_equal(kernel(x, row), op(row, x))
    assert ("matmul" in str(kernel.compile(x, row)._program.linked)) == by_matmul
