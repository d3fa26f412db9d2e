"""NKI's products, transposes and MX formats, against NumPy and ml_dtypes."""

import ml_dtypes
import nki
import nki.isa as nisa
import nki.language as nl
import numpy as np
import pytest
from ml_dtypes import bfloat16
from nki_bench import RNG, close, into, normal, on_tiles, run, same, to_hbm
from workbench import assert_bits, double_row_order

F32 = nl.float32


def product(a, b):
    return a.astype(np.float64).T @ b.astype(np.float64)


@pytest.mark.parametrize("target", ["trn1", "trn2", "trn3"])
@pytest.mark.parametrize(
    ("k", "m", "n", "dtype"), [(1, 1, 1, "float32"), (127, 5, 512, "bfloat16"), (5, 128, 129, "float16")]
)
def test_matmul(target, k, m, n, dtype):
    a, b = normal(k, m, dtype=dtype), normal(k, n, dtype=dtype)
    close(
        on_tiles(lambda a, b: nl.matmul(nl.copy(nl.transpose(a), dtype), b), a, b, target=target), product(a, b), 1e-4
    )


@pytest.mark.filterwarnings("ignore:.*memset cleared")
def test_groups_that_share_a_bank_keep_their_sums():
    def body(a, b):
        interleaved, restarted, cleared = (nl.ndarray((5, 2, 7), F32, nl.psum) for _ in range(3))
        for round in range(3):
            if round != 1:
                nisa.memset(cleared, 0)
            for half in range(2):
                nisa.nc_matmul(interleaved[:, half], a, b)
                nisa.nc_matmul(restarted[:, half], a, b, accumulate=round > 0)
                nisa.nc_matmul(cleared[:, half], a, b, accumulate=True)
        return interleaved, restarted, cleared

    a, b = normal(9, 5), normal(9, 7)
    for result, count in zip(on_tiles(body, a, b), (3, 3, 1), strict=True):
        close(result, count * np.stack([product(a, b)] * 2, 1), 1e-4)


def test_tiles_of_the_array_and_double_rows():
    def body(a, b, c, d):
        tiled = nl.ndarray((64, 9), F32, nl.psum)
        for n in range(2):
            rows = slice(32 * n, 32 * n + 32)
            nisa.nc_matmul(tiled[rows], a[rows], b, tile_position=(32 * n, 32 * n), tile_size=(32, 32))
        return tiled, into(
            (6, 9), F32, nisa.nc_matmul, c, d, perf_mode=nisa.matmul_perf_mode.double_row, buffer=nl.psum
        )

    a, b = normal(64, 32, dtype=bfloat16), normal(32, 9, dtype=bfloat16)
    c, d = normal(128, 2, 6, dtype="float8_e4m3"), normal(128, 2, 9, dtype="float8_e5m2")
    tiled, doubled = on_tiles(body, a, b, c, d)
    close(tiled, np.concatenate([product(a[:32], b), product(a[32:], b)]), 1e-4)
    assert_bits(doubled, double_row_order(c, d))


@pytest.mark.parametrize(("rows", "columns"), [(128, 512), (32, 1500), (1, 1)])
def test_double_row_with_planes_in_place_and_into_several_banks(rows, columns):
    a, b = normal(100, 2, rows, dtype="float8_e5m2"), normal(100, 2, columns, dtype="float8_e5m2")

    def body(a, b):
        return into((rows, columns), F32, nisa.nc_matmul, a, b, perf_mode="double_row", buffer=nl.psum)

    assert_bits(on_tiles(body, a, b, target="trn3"), double_row_order(a, b))


@pytest.mark.parametrize("dtype", [nl.float32, nl.bfloat16])
def test_trn3_multiplies_into_several_banks(dtype):
    a, b = normal(9, 5, dtype=bfloat16), normal(9, 4095, dtype=bfloat16)
    result = on_tiles(lambda a, b: into((5, 4095), dtype, nisa.nc_matmul, a, b, buffer=nl.psum), a, b, target="trn3")
    close(result, product(a, b), 1e-2)


@pytest.mark.parametrize("dtype", ["float32", "int32", "bfloat16", "uint16", "float8_e4m3"])
def test_transposes_move_bits(dtype):
    def body(x):
        return into((127, 5), dtype, nisa.nc_transpose, x, buffer=nl.psum), into(
            (31, 5), dtype, nisa.nc_transpose, x[:, :31]
        )

    x = RNG.integers(0, 256, (5, 127 * np.dtype(dtype).itemsize), np.uint8).view(dtype)
    large, small = on_tiles(body, x)
    assert (large.tobytes(), small.tobytes()) == (x.T.tobytes(), x[:, :31].T.tobytes())


SCALE_ROWS = np.add.outer([0, 32], range(4)).reshape(-1)


@pytest.mark.parametrize(("name", "top"), [("float8_e4m3fn", 8), ("float8_e5m2", 15)])
def test_quantize_mx(name, top):
    def body(x):
        scales = nl.zeros((64, 5), nl.uint8)
        return into((64, 5), f"{name}_x4", nisa.quantize_mx, x, scales[4:]), scales

    x = (normal(64, 20) * 10.0 ** RNG.integers(-20, 20, (1, 20))).astype(bfloat16)
    x[:8, :4] = 0
    values, scales = on_tiles(body, x, target="trn3")
    groups = x.astype(np.float64).reshape(8, 8, 5, 4)
    largest = np.abs(groups).max((1, 3), keepdims=True)
    exponents = np.maximum(np.floor(np.log2(np.maximum(largest, 1e-300))) - (top - 1), -127)
    same(scales[SCALE_ROWS + 4], exponents[:, 0, :, 0] + 127)
    same(values.view(name), (groups / 2**exponents).reshape(64, 20).astype(name))


def to_11_bits(x):
    mantissa, exponent = np.frexp(x)
    return np.ldexp(np.round(mantissa * 2048), exponent - 11)


@pytest.mark.parametrize("columns", [9, 700])
def test_matmul_mx(columns):
    @nki.jit(platform_target="trn3")
    def kernel(a, b, a_scales, b_scales):
        a, b = nl.load(a).view(nl.float4_e2m1fn_x4), nl.load(b).view(nl.float8_e4m3fn_x4)
        sums = into((6, columns), F32, nisa.nc_matmul_mx, a, b, nl.load(a_scales), nl.load(b_scales), buffer=nl.psum)
        nisa.nc_matmul_mx(sums, a, b, nl.load(a_scales), nl.load(b_scales))
        return to_hbm(sums)

    nibbles, b = RNG.integers(0, 16, (64, 24), np.uint8), normal(64, 4 * columns, dtype="float8_e4m3fn")
    scales = [RNG.integers(124, 130, (64, n), np.uint8) for n in (6, columns)]
    a, b_values = (
        values.astype(np.float64).reshape(64, -1, 4) * 2.0 ** (scale[SCALE_ROWS].repeat(8, 0)[..., None] - 127.0)
        for values, scale in zip((nibbles.view(ml_dtypes.float4_e2m1fn), b), scales, strict=True)
    )
    # The chip rounds each pair of products, and each partition's sum.
    pairs = to_11_bits(np.einsum("pmq,pnq->pmnq", a, b_values).reshape(64, 6, columns, 2, 2).sum(-1))
    expected = 2 * to_11_bits(pairs.sum(-1)).sum(0)
    close(run(kernel, nibbles[:, ::2] | nibbles[:, 1::2] << 4, b, *scales), expected, 1e-4)


def test_matmul_mx_of_indirect_views():
    def body(a, b, a_scales, b_scales, index):
        a, b = a.view(nl.float8_e5m2_x4), b.view(nl.float8_e5m2_x4)
        whole = into((6, 9), F32, nisa.nc_matmul_mx, a, b, a_scales, b_scales, buffer=nl.psum)
        b, b_scales = b.indirect(index, 5), b_scales.indirect(index, 5)
        return whole, into((6, 5), F32, nisa.nc_matmul_mx, a, b, a_scales, b_scales, buffer=nl.psum)

    values = [normal(64, 4 * n, dtype="float8_e5m2") for n in (6, 9)]
    scales = [RNG.integers(124, 130, (64, n), np.uint8) for n in (6, 9)]
    offsets = RNG.integers(0, 9, (32, 1), np.uint16)
    whole, chosen = on_tiles(body, *values, *scales, np.tile(offsets, (2, 1)), target="trn3")
    same(chosen, whole[:, offsets[:5, 0]])
