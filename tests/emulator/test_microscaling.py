"""Trainium3's microscaling instructions and GPSIMD's `dequantize`, against NumPy and ml_dtypes."""

import ml_dtypes
import numpy as np
import pytest
from workbench import BF16, Workbench, assert_bits, normal, psum, random_bits

FORMATS = {"fp8_e4": ml_dtypes.float8_e4m3fn, "fp8_e5": ml_dtypes.float8_e5m2, "fp4_e2": ml_dtypes.float4_e2m1fn}


def scale_rows(rows, first):
    """The partition of each group's scales."""
    groups = np.arange(rows // 8)
    return groups // 4 * 32 + first + groups % 4


def pack(codes, bits):
    """Bytes that hold each row's codes from the low bits on."""
    spread = np.unpackbits(codes.view(np.uint8)[..., None], -1, bits, bitorder="little")
    return np.packbits(spread.reshape(len(codes), -1), -1, bitorder="little")


class Microscaled:
    """Random values and scales in SBUF. `exact` is their product, by partition, column and place in an element."""

    def __init__(self, bench, name, rows, columns, first=0, seed=0):
        values = (2 * normal(rows, 4 * columns, seed=seed)).astype(FORMATS[name])
        codes = 124 + random_bits(np.uint8, rows // 8, columns, seed=seed) % 7
        scales = np.full((rows, columns), 255, np.uint8)
        scales[scale_rows(rows, first)] = codes
        self.data = bench.put(pack(values, 4).view(np.uint16) if name == "fp4_e2" else values.view(np.uint32))
        self.scales = bench.put(scales)
        self.fields = f"count={4 * columns} scale_partition={first} dtype={name} rows={rows}"
        self.exact = values.astype(float).reshape(rows, columns, 4) * 2.0 ** (codes.repeat(8, 0)[..., None] - 127.0)

    def walked(self, step):
        start = 0 if step == 1 else self.exact.shape[1] - 1
        data, scales = self.data.walk("", start), self.scales.walk("", start)
        return f"src={data.address} scales={scales.address} step={step} {self.fields}"


def to_11_bits(x):
    fraction, exponent = np.frexp(x)
    return np.ldexp(np.rint(np.ldexp(fraction, 11)), exponent - 11)


def measured_product(weights, moving):
    """The rounding and the order that MMA-Sim measured on Trainium3."""
    terms = np.zeros((128, weights.shape[1], moving.shape[1], 4))
    terms[: len(weights)] = weights[:, :, None] * moving[:, None]
    cells = to_11_bits(to_11_bits(terms[..., 0] + terms[..., 1]) + to_11_bits(terms[..., 2] + terms[..., 3]))
    runs = cells.astype(np.float32).reshape(4, 4, 8, *cells.shape[1:])[:, [0, 2, 1, 3]].reshape(8, 16, *cells.shape[1:])
    sums = np.add.accumulate(runs, 1)[:, -1]
    while len(sums) > 1:
        sums = sums[0::2] + sums[1::2]
    return sums[0]


@pytest.mark.parametrize(
    ("stationary", "moving", "rows", "row_groups", "columns", "width", "dtype"),
    [
        ("fp8_e4", "fp8_e4", 128, 15, 128, 129, np.float32),
        ("fp4_e2", "fp8_e5", 96, 15, 34, 17, BF16),
        ("fp8_e5", "fp4_e2", 32, 4, 2, 1, np.float32),
        ("fp4_e2", "fp4_e2", 64, 12, 6, 512, np.float32),
    ],
)
def test_matmuls(stationary, moving, rows, row_groups, columns, width, dtype):
    bench, sums = Workbench("trn3"), psum(width, dtype)
    y, array = bench.empty(columns, width, dtype), f"columns={columns} row_groups={row_groups} column_groups=15"
    expected, exact = np.zeros((columns, width), dtype), 0
    for part in range(2):
        w = Microscaled(bench, stationary, rows, columns, first=4 * part, seed=part)
        x = Microscaled(bench, moving, rows, width, first=12 * part, seed=part + 2)
        bench.do("pe", f"load_weights_mx {w.walked(-1)} {array}")
        bench.do("pe", f"matmul_mx {sums:dst} {x.walked(1)} {array} begin={1 - part} end={part}")
        expected = (expected.astype(np.float32) + measured_product(w.exact, x.exact)).astype(dtype)
        exact += np.einsum("pcq,pnq->cn", w.exact, x.exact)
    bench.do("dve", f"copy {y:dst} {sums:src} partitions={columns}")
    bench.run()
    assert_bits(y.value, expected)
    assert np.linalg.norm(y.value.astype(float) - exact) < 4e-3 * np.linalg.norm(exact)


def test_weights_that_are_walked_forwards_are_refused():
    bench = Workbench("trn3")
    w = Microscaled(bench, "fp8_e4", 32, 2)
    bench.do("pe", f"load_weights_mx {w.walked(1)} columns=2 row_groups=1 column_groups=15")
    assert "`step` of 1" in bench.run(3)


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        (["matmul_mx"], "no microscaled weights"),
        (["load_narrow_mx", "matmul_mx"], "no microscaled weights"),
        (["load_mx", "load", "matmul_mx"], "no microscaled weights"),
        (["load", "load_mx", "matmul"], "no weights are loaded"),
    ],
)
def test_the_array_holds_only_the_weights_that_were_loaded_last(steps, message):
    bench, groups = Workbench("trn3"), "row_groups=1 column_groups=15"
    narrow, wide = (Microscaled(bench, "fp8_e4", 32, columns) for columns in (2, 4))
    plain = f"src={bench.put(normal(32, 4, dtype=BF16))} dtype=bf16 rows=32 columns=4"
    instructions = {
        "load": f"load_weights {plain}",
        "matmul": f"matmul dst={psum(4)} {plain} begin=1",
        "load_mx": f"load_weights_mx {wide.walked(-1)} columns=4",
        "load_narrow_mx": f"load_weights_mx {narrow.walked(-1)} columns=2",
        "matmul_mx": f"matmul_mx {psum(4):dst} {wide.walked(1)} columns=4 begin=1",
    }
    for step in steps:
        bench.do("pe", f"{instructions[step]} {groups}")
    assert message in bench.run(1)


def quantize(a, name, first, saturate=0):
    bench, (rows, count) = Workbench("trn3"), a.shape
    x, y, scales = bench.put(a), bench.empty(rows, count, FORMATS[name]), bench.empty(rows, count // 4, np.uint8)
    place = f"dst={y.address} count={count} step=1 scales={scales.address} scale_partition={first}"
    bench.do("dve", f"quantize_mx {place} dst_type={name} {x:src} saturate={saturate} partitions={rows}")
    bench.run()
    return y.value, scales.value


@pytest.mark.parametrize(("name", "top"), [("fp8_e4", 8), ("fp8_e5", 15)])
@pytest.mark.parametrize(
    ("dtype", "rows", "columns", "first"), [(BF16, 128, 129, 0), (np.float16, 32, 1, 12), (BF16, 64, 2048, 4)]
)
def test_quantizing_follows_the_nki_reference(name, top, dtype, rows, columns, first):
    spread = 120 if dtype is BF16 else 4
    sizes = 2.0 ** np.random.default_rng(0).integers(-spread - 10, spread, (rows // 8, 1, columns, 1))
    sizes[0, 0, 0] = 0
    groups = (normal(rows // 8, 8, columns, 4) * sizes).astype(dtype)
    values, scales = quantize(groups.reshape(rows, -1), name, first)
    with np.errstate(divide="ignore"):
        largest = np.abs(groups.astype(float)).max((1, 3), keepdims=True)
        exponents = np.maximum(np.floor(np.log2(largest)) - (top - 1), -127)
    assert_bits(values, (groups.astype(float) / 2**exponents).astype(FORMATS[name]).reshape(rows, -1))
    expected = np.full_like(scales, 0x5A)
    expected[scale_rows(rows, first)] = exponents[:, 0, :, 0] + 127
    assert_bits(scales, expected)


@pytest.mark.parametrize(("saturate", "expected"), [(0, np.nan), (1, -448)])
def test_quantizing_an_infinity(saturate, expected):
    a = np.ones((32, 4), BF16)
    a[9, 2] = -np.inf
    values, _ = quantize(a, "fp8_e4", 0, saturate)
    np.testing.assert_equal(float(values[9, 2]), expected)
    assert (values[:8] == 128).all()


@pytest.mark.parametrize(
    ("name", "narrow", "bits", "wide"),
    [
        ("e2m1_to_e5m2", ml_dtypes.float4_e2m1fn, 4, ml_dtypes.float8_e5m2),
        ("int4_to_e5m2", ml_dtypes.int4, 4, ml_dtypes.float8_e5m2),
        ("e2m3_to_e4m3", ml_dtypes.float6_e2m3fn, 6, ml_dtypes.float8_e4m3),
    ],
)
def test_dequantizing_every_code(name, narrow, bits, wide):
    codes = np.random.default_rng(0).permutation(5 * 208).reshape(5, 208).astype(np.uint8) % (1 << bits)
    bench = Workbench()
    x, y = bench.put(pack(codes, bits).view(np.uint32)), bench.empty(5, 52, np.uint32)
    bench.do("pool", f"dequantize format={name} {y:dst} {x:src} partitions=5")
    bench.run()
    assert_bits(y.value.view(wide), codes.view(narrow).astype(np.float32).astype(wide))


@pytest.mark.parametrize(
    ("name", "seed", "on_the_chip"),
    [
        ("fp8_e4", 710301, 0xC617844C),
        ("fp8_e4", 710302, 0xC5C34F06),
        ("fp8_e5", 710301, 0xC6285494),
        ("fp8_e5", 710302, 0xC5DB1B28),
        ("fp4_e2", 710301, 0xC3BF0000),
        ("fp4_e2", 710302, 0xC3054000),
    ],
)
def test_sums_that_were_recorded_on_trainium3(name, seed, on_the_chip):
    """The results and the seeds of their operands are those of jiayi-wang98/MMA-Sim-TPU-Trainium."""
    values = np.arange(8 if name == "fp4_e2" else 120, dtype=np.uint8).view(FORMATS[name]).astype(float)
    magnitudes, random = values[(values >= 2**-6) & (values <= 64)], np.random.default_rng(seed)
    terms = np.reshape([random.choice(magnitudes) * random.choice([1, -1]) for _ in range(1024)], (128, 4, 2))
    bench = Workbench("trn3")
    w, x = (bench.put(pack(terms[..., n].astype(FORMATS[name]), 4 if name == "fp4_e2" else 8)) for n in range(2))
    scales, y = bench.put(np.full((128, 1), 127, np.uint8)), bench.empty(1, 1)
    common = f"count=4 scales={scales.address} dtype={name} rows=128 columns=1 row_groups=15 column_groups=15"
    bench.do("pe", f"load_weights_mx src={w.address} step=-1 {common}")
    bench.do("pe", f"matmul_mx {psum(1):dst} src={x.address} step=1 begin=1 {common}")
    bench.do("dve", f"copy {y:dst} {psum(1):src} partitions=1")
    bench.run()
    assert y.value.view(np.uint32)[0, 0] == on_the_chip
