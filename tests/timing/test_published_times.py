"""Small kernels against the times published for their like. `benchmarks/kernel_times.py` takes the real ones."""

import numpy as np
import opentrn.nki as nki
import opentrn.nki.isa as nisa
import opentrn.nki.language as nl
import pytest
from opentrn.nki import _first as first
from opentrn.nki._first import isa as first_isa
from opentrn.nki._first import language as first_nl


def test_a_round_of_a_loop_on_trn3():
    """OswaldHe/neuron-gpsimd-tool: 13.0 us for one round of a small addition, and 495.7 us for 201."""

    @nki.jit(platform_target="trn3")
    def rounds(x, count):
        y, tile, total = nl.ndarray(x.shape, x.dtype, nl.shared_hbm), nl.load(x), nl.zeros(x.shape, x.dtype)
        register = nisa.register_alloc()
        nisa.register_load(register, nl.load(count))
        nl.fori_loop(0, register, lambda _: nisa.tensor_tensor(total, total, tile, nl.add))
        nl.store(y, total)
        return y

    one, many = (rounds.profile(np.ones((128, 64), np.int32), np.int32([[n]])).total_ns for n in (1, 201))
    assert many - one == pytest.approx(495_700 - 13_000, rel=0.15)


def test_two_cores_of_trn3_store_at_the_measured_rate():
    """jianyinglangaws/trn3-bench: 1.20 TB/s, which is also the slope between two lengths."""

    @nki.jit(platform_target="trn3")
    def stores(x, count):
        y, tile = nl.ndarray((2, count, *x.shape), x.dtype, nl.shared_hbm), nl.load(x)
        for n in range(count):
            nl.store(y[nl.program_id(0), n], tile)
        return y

    x = np.ones((128, 2048), np.float32)
    few, many = (stores[2].profile(x, count) for count in (4, 12))
    assert 2 * 8 * x.nbytes / (many.total_ns - few.total_ns) == pytest.approx(1200, rel=0.05)
    assert many["uncalibrated_share"] == 1


@pytest.mark.parametrize("shape", [(128, 64), (300, 128), (5, 3)])
def test_the_first_generation_transposes_fp32_loads_on_the_tensor_engine(shape):
    """As a profile in Jerry2423/kda-for-trainium shows."""

    @first.jit(platform_target="trn2")
    def transposed(x):
        y = first_nl.ndarray(x.shape[::-1], x.dtype, buffer=first_nl.shared_hbm)
        first_nl.store(y, first_nl.load_transpose2d(x))
        return y

    x = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    x[0, :2] = np.inf, np.nan
    np.testing.assert_array_equal(transposed(x), x.T)
    assert "matmul" in {each["opcode"] for each in transposed.profile(x)["classes"]}


def test_the_first_generation_computes_once_what_a_loop_repeats():
    """The times of the SDK's Mamba tutorial leave no room for it. Each round's result is still a tile of its own."""

    @first.jit(platform_target="trn2")
    def repeats(x):
        y = first_nl.ndarray((6, *x.shape), x.dtype, buffer=first_nl.shared_hbm)
        tile, squares = first_nl.load(x), []
        for n in range(6):
            if n == 4:
                tile[...] = first_nl.add(tile, 1.0)
            square = first_isa.tensor_tensor(tile, tile, np.multiply)
            squares.append(square)
        squares[0][:, 1:] = 7.0
        squares[2] += squares[3]
        for n, square in enumerate(squares):
            first_nl.store(y[n], square)
        return y

    x = np.arange(128 * 8, dtype=np.float32).reshape(128, 8)
    expected = np.stack([x * x, x * x, 2 * x * x, x * x, (x + 1) ** 2, (x + 1) ** 2])
    expected[0, :, 1:] = 7
    np.testing.assert_array_equal(repeats(x), expected)
    assert sum(each["count"] for each in repeats.profile(x)["classes"] if each["opcode"] == "tensor_tensor") == 3
