"""Conversions between element types, against ml_dtypes and NumPy."""

import ml_dtypes
import numpy as np
import pytest
from workbench import BF16, Workbench, assert_bits, random_bits

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

FP8 = [
    ("trn1", ml_dtypes.float8_e3m4),
    ("trn2", ml_dtypes.float8_e4m3),
    ("trn3", ml_dtypes.float8_e4m3fn),
    ("trn2", ml_dtypes.float8_e5m2),
]
NARROW = [*FP8, ("trn2", BF16), ("trn2", np.float16)]
INTEGERS = [np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32]


def cast(target, values, dtype, *declarations):
    bench = Workbench(target)
    bench.declare(*declarations)
    x = bench.put(values)
    y = bench.empty(*values.shape, dtype)
    bench.do("dve", f"cast {y:dst} {x:src} partitions={len(values)}")
    bench.run()
    return y.value


def every_value(dtype):
    size = np.dtype(dtype).itemsize
    return np.arange(256**size, dtype=f"u{size}").view(dtype).reshape(128, -1)


@pytest.mark.parametrize(("target", "dtype"), NARROW)
def test_every_narrow_float_widens_exactly(target, dtype):
    assert_bits(cast(target, every_value(dtype), np.float32), every_value(dtype).astype(np.float32))


@pytest.mark.parametrize(("target", "dtype"), NARROW)
def test_rounding_of_every_upper_half_with_each_kind_of_lower_half(target, dtype):
    # For fp8 only the upper half and whether the lower one is zero matter, so this is every case.
    lower = np.array([0, 1, 0xFFF, 0x1000, 0x1001, 0x2000, 0x3000, 0x4000, 0x7FFF, 0x8000, 0x8001, 0xC000, 0xFFFF])
    values = (np.arange(1 << 16)[:, None] << 16 | lower).astype(np.uint32).view(np.float32).reshape(128, -1)
    assert_bits(cast(target, values, dtype), values.astype(dtype))


@pytest.mark.parametrize(("target", "dtype"), FP8)
@pytest.mark.parametrize("source", [BF16, np.float16])
def test_every_half_to_fp8(target, dtype, source):
    assert_bits(cast(target, every_value(source), dtype), every_value(source).astype(np.float32).astype(dtype))


@pytest.mark.parametrize("dtype", [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2])
def test_finite_values_saturate_if_the_program_says_so(dtype):
    values, largest = every_value(BF16).astype(np.float32), float(ml_dtypes.finfo(dtype).max)
    expected = np.where(np.isfinite(values), values.clip(-largest, largest), values).astype(dtype)
    assert_bits(cast("trn3", values, dtype, 'fp8 {"fp8_range_extension": true, "ocp_sat": true}'), expected)


@pytest.mark.parametrize(("target", "expected"), [("trn3", 57344), ("trn2", np.inf)])
def test_the_runtime_can_ask_trn3_to_saturate(monkeypatch, target, expected):
    monkeypatch.setenv("NEURON_RT_ENABLE_OCP_SATURATION", "1")
    narrow = cast(target, np.float32([[1e6, -1e6, 3]]), ml_dtypes.float8_e5m2)
    assert narrow.astype(np.float32).tolist() == [[expected, -expected, 3]]


@pytest.mark.parametrize("dtype", INTEGERS)
def test_floats_round_to_the_nearest_even_integer_and_saturate(dtype):
    edges = [0.5, 1.5, 2.5, 126.5, 127.5, 255.5, 32767.5, 65535.5, 2.0**31, 2.0**32, 3e38, np.inf, np.nan]
    values = np.array([edges, np.negative(edges)], np.float32)
    limits = np.iinfo(dtype)
    expected = np.clip(np.rint(np.nan_to_num(values.astype(np.float64))), limits.min, limits.max).astype(dtype)
    assert_bits(cast("trn2", values, dtype), expected)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers_become_floats(dtype):
    values = random_bits(dtype, 5, 129)
    assert_bits(cast("trn1", values, np.float32), values.astype(np.float32))
