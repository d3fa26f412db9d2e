"""Matmuls whose results people have recorded on chips, run as NKI kernels.

The Trainium3 results are all those of jiayi-wang98/MMA-Sim-TPU-Trainium's `measured.json`, and the Trainium2 ones are
from trnsci's post of 2026-11-25. Their dense operands come from NumPy's generator, with the seeds that they name.
"""

from fractions import Fraction

import nki.isa as nisa
import nki.language as nl
import numpy as np
import pytest
from ml_dtypes import bfloat16, float4_e2m1fn, float8_e4m3, float8_e4m3fn, float8_e5m2
from nki_bench import into, on_tiles

# The bits of a mantissa, and the largest exponent of either sign.
SPREAD = {bfloat16: (7, 12), np.float16: (7, 12), np.float32: (7, 12), float8_e5m2: (2, 10)}
SPREAD |= {float8_e4m3: (3, 4), float8_e4m3fn: (3, 4)}


def product(a, b, target="trn3", **options):
    shape = (a.shape[-1], b.shape[-1])
    return on_tiles(
        lambda a, b: into(shape, nl.float32, nisa.nc_matmul, a, b, buffer=nl.psum, **options), a, b, target=target
    )


def bits(result):
    return result.view(np.uint32)[0, 0]


def dense(seed, count, dtype):
    random, (mantissa, exponent) = np.random.default_rng(seed), SPREAD[dtype]

    def operand():
        values = random.choice([-1, 1], count) * (1 + random.integers(0, 2**mantissa, count) / 2**mantissa)
        return np.ldexp(values, random.integers(-exponent, exponent + 1, count)).astype(dtype)

    return operand(), operand()


def column(values, dtype):
    return np.pad(np.array(values, dtype), (0, 128 - len(values)))[:, None]


@pytest.mark.parametrize(
    ("dtype", "on_the_chip"),
    [
        (bfloat16, 0xCB325268),
        (np.float16, 0xCB325268),
        (np.float32, 0xCB325268),
        (float8_e4m3, 0xC492E4B9),
        (float8_e4m3fn, 0xC492E4B9),
        (float8_e5m2, 0xC94B175D),
    ],
)
def test_dense_sums(dtype, on_the_chip):
    a, b = dense(710301, 128, dtype)
    assert bits(product(a[:, None], b[:, None])) == on_the_chip


@pytest.mark.parametrize("dtype", [bfloat16, np.float32])
def test_the_ends_of_the_range(dtype):
    assert bits(product(column([2.0**-133], dtype), column([1], dtype))) == 0x00010000
    assert bits(product(column([2.0**127, -(2.0**127), 1], dtype), column([2, 2, 1], dtype))) == 0x3F800000


@pytest.mark.parametrize(
    ("dtype", "interleaved", "seed", "on_the_chip"),
    [
        (float8_e4m3, False, 710301, 0x43207028),
        (float8_e4m3, False, 910301, 0x44D142C5),
        (float8_e5m2, True, 710301, 0xC91EDB2C),
        (float8_e5m2, True, 910301, 0x4A68AE1A),
    ],
)
def test_double_row(dtype, interleaved, seed, on_the_chip):
    pairs = (x.reshape(128, 2) if interleaved else x.reshape(2, 128).T for x in dense(seed, 256, dtype))
    a, b = (np.repeat(x[..., None], 16, axis=2) for x in pairs)
    assert bits(product(a, b, perf_mode=nisa.matmul_perf_mode.double_row)) == on_the_chip


def microscaled_product(a, b, dtype, exponents_a=(), exponents_b=()):
    """Of 512 values each, with an exponent for each 32 of them."""
    packed = getattr(nl, f"{np.dtype(dtype).name}_x4")

    def operand(values, exponents):
        codes = values.astype(dtype).view(np.uint8).reshape(128, 4)
        words = (
            (codes[:, ::2] | codes[:, 1::2] << 4).view(np.uint16) if dtype is float4_e2m1fn else codes.view(np.uint32)
        )
        scales = np.full((128, 2), 127, np.uint8)
        for group, exponent in enumerate(exponents):
            scales[group // 4 * 32 + group % 4] += exponent
        return np.repeat(words, 2, axis=1), scales

    def body(a, scales_a, b, scales_b):
        return into(
            (2, 2), nl.float32, nisa.nc_matmul_mx, a.view(packed), b.view(packed), scales_a, scales_b, buffer=nl.psum
        )

    return on_tiles(body, *operand(a, exponents_a), *operand(b, exponents_b), target="trn3")


@pytest.mark.parametrize(
    ("dtype", "seed", "on_the_chip"),
    [
        (float8_e4m3fn, 710301, 0xC617844C),
        (float8_e4m3fn, 710302, 0xC5C34F06),
        (float8_e5m2, 710301, 0xC6285494),
        (float8_e5m2, 710302, 0xC5DB1B28),
        (float4_e2m1fn, 710301, 0xC3BF0000),
        (float4_e2m1fn, 710302, 0xC3054000),
    ],
)
def test_dense_microscaled_sums(dtype, seed, on_the_chip):
    values = np.arange(8 if dtype is float4_e2m1fn else 120, dtype=np.uint8).view(dtype).astype(np.float64)
    magnitudes, random = values[(values >= 2**-6) & (values <= 64)], np.random.default_rng(seed)
    a, b = np.reshape([random.choice(magnitudes) * random.choice([1, -1]) for _ in range(1024)], (512, 2)).T
    assert bits(microscaled_product(a, b, dtype)) == on_the_chip


@pytest.mark.parametrize("dtype", [float8_e4m3fn, float8_e5m2, float4_e2m1fn])
def test_microscaled_groups_that_cancel(dtype):
    a, b = np.zeros((2, 512))
    a[[0, 39, 65]], b[[0, 39, 65]] = [1, 1, -1], 1
    assert bits(microscaled_product(a, b, dtype, [24], [0, 0, 24])) == 0x3F800000


def test_ties_add_up_within_a_matmul_on_trn2():
    result = product(np.ones((128, 1), "f4"), column([1] + [2.0**-24] * 127, "f4"), "trn2")
    assert result[0, 0] == np.float32(1.0000057)


def test_separate_fp32_passes_round_as_trn2_does(monkeypatch):
    random, (a, b) = np.random.default_rng(2), np.zeros((2, 128, 128), "f4")
    a[0] = random.uniform(1, 2, 128) * random.choice([-1, 1], 128)
    b[0] = random.uniform(1, 2, 128)
    exact = np.outer(a[0].astype("f8"), b[0])
    assert (product(a, b, "trn2") == exact.astype("f4")).all()
    monkeypatch.setenv("OPENTRN_EXACT_FP32", "1")
    result = product(a, b, "trn2")
    assert (result == exact.astype("f4")).sum() == 12341
    assert f"{abs(result / exact - 1).max():.2e}" == "1.13e-07"


def with_any_exponent(a, b):
    """The measured order of sums, in rational numbers that are rounded to 24 bits."""

    def add(x, y):
        total = x + y
        unit = Fraction(2) ** (abs(total.numerator).bit_length() - total.denominator.bit_length() - 23)
        return round(total / unit) * unit

    runs = [Fraction(0)] * 4
    for k, (x, y) in enumerate(zip(a.tolist(), b.tolist(), strict=True)):
        runs[k // 32] = add(runs[k // 32], Fraction(x) * Fraction(y))
    with np.errstate(over="ignore"):
        return np.float32(float(add(add(*runs[:2]), add(*runs[2:]))))


@pytest.mark.parametrize("simd", ["portable", "avx2", "avx512"])
@pytest.mark.parametrize(("depth", "rows", "columns"), [(3, 1, 1), (70, 7, 19), (128, 13, 67)])
def test_sums_that_pass_the_range_anywhere(monkeypatch, simd, depth, rows, columns):
    monkeypatch.setenv("OPENTRN_SIMD", simd)
    random = np.random.default_rng(depth)
    a, b = (random.standard_normal((depth, width)).astype("f4") * 2**60 for width in (rows, columns))
    first, second = random.choice(depth, 2, replace=False)
    a[first] *= 2**12
    a[second], b[second] = -a[first], b[first]
    expected = np.array([[with_any_exponent(x, y) for y in b.T] for x in a.T])
    assert np.isfinite(expected).any()
    np.testing.assert_array_equal(product(a, b), expected)


def test_infinities_and_nans_stay_beside_sums_that_pass_the_range():
    a = np.array([[2.0**127] * 3, [-(2.0**127)] * 3, [1, -np.inf, np.nan]], "f4")
    np.testing.assert_array_equal(product(a, np.float32([[4], [4], [1]]))[:, 0], [1, -np.inf, np.nan])
