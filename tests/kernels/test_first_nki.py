"""The operations of `neuronxcc.nki`, the first generation of NKI, against NumPy."""

import ml_dtypes
import neuronxcc.nki as nki
import neuronxcc.nki.compiler as ncc
import neuronxcc.nki.isa as nisa
import neuronxcc.nki.language as nl
import numpy as np
import pytest
from first_bench import instructions, on_tiles, output, random, stored, tiled_matmul, whole_numbers

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize("target", ["trn1", "trn2"])
@pytest.mark.parametrize("sizes", [(256, 128, 512), (1, 1, 1), (130, 129, 513), (127, 33, 1025)])
def test_a_matmul_of_any_size(sizes, target):
    left, right = whole_numbers(*sizes[:2]), whole_numbers(sizes[0], sizes[2])
    np.testing.assert_array_equal(nki.jit(tiled_matmul, platform_target=target)(left, right), left.T @ right)


def test_assignments_and_sums_add_no_instruction():
    def scaled(tile):
        return nl.multiply(tile, 2.0)

    def kernel(x, y):
        held = nl.zeros((2, nl.par_dim(128), 128), nl.bfloat16)
        total = nl.zeros((128, 128), nl.float32, buffer=nl.psum)
        for k in nl.affine_range(2):
            loaded = nl.load(x[k])
            held[k] = loaded
            product = nl.matmul(held[k], nl.load(y[k]), transpose_x=True)
            total[:, :] += product
        result = nl.ndarray((128, 256), nl.float32)
        result[:, :128] = nisa.tensor_scalar(total, np.maximum, 0.0)
        result[:, 128:] = scaled(total)
        return stored(result)

    x, y = (whole_numbers(2, 128, 128, dtype=ml_dtypes.bfloat16) for _ in range(2))
    total = np.einsum("bki,bkj->ij", x.astype("f4"), y.astype("f4"))
    np.testing.assert_array_equal(nki.jit(kernel)(x, y), np.hstack([total.clip(0), 2 * total]))
    counts = instructions(kernel, x, y)
    assert counts["matmul"] == 2 and not counts.keys() & {"copy", "cast", "memset", "tensor_tensor"}


def test_a_result_that_is_used_again_is_not_its_destination():
    def function(x):
        target = nl.ndarray(x.shape, x.dtype)
        doubled = x * 2
        target[...] = doubled
        target[...] = target + 1
        rounded = nl.ndarray(x.shape, x.dtype)
        rounded[...] = nl.copy(x + 0.25, dtype=nl.int32)
        x[:, 1:] = x[:, :-1] + 0
        return doubled, target, rounded, x

    x = whole_numbers(3, 700)
    for actual, expected in zip(
        on_tiles(function, x), [2 * x, 2 * x + 1, x, np.hstack([x[:, :1], x[:, :-1]])], strict=True
    ):
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("target", ["trn1", "trn2"])
@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_psum_holds_what_was_put_there(dtype, target):
    def function(a, b):
        partly = nl.zeros((64, 192), dtype, buffer=nl.psum)
        for _ in nl.affine_range(2):
            partly[:, 64:128] += nisa.nc_matmul(a, b)
        biased = nl.full((64, 64), 3, nl.float32, buffer=nl.psum)
        biased += nisa.nc_matmul(a, b)
        again = nl.ndarray((64, 64), nl.float32, buffer=nl.psum)
        for _ in nl.sequential_range(2):
            again[...] = 0
            again += nisa.nc_matmul(a, b)
        turned = nl.ndarray((64, 64), nl.float32, buffer=nl.psum)
        turned[:, :32] = nisa.nc_transpose(a)
        turned[:, 32:] = nl.copy(biased[:, 32:]) * 1.001953125
        in_sbuf = nl.zeros((64, 64), nl.float32)
        in_sbuf += nl.matmul(nl.transpose(a), b)
        return partly, biased, again, turned, in_sbuf, biased + again

    a, b = whole_numbers(32, 64, dtype=dtype, low=-1, high=2), whole_numbers(32, 64, low=-1, high=2)
    product = a.astype("f4").T @ b
    expected = [
        np.hstack([0 * product, 2 * product, 0 * product]),
        product + 3,
        product,
        np.hstack([a.astype("f4").T, (product[:, 32:] + 3) * 1.001953125]),
        product,
        2 * product + 3,
    ]
    for actual, wanted in zip(on_tiles(function, a, b, platform_target=target), expected, strict=True):
        np.testing.assert_array_equal(actual.astype("f4"), wanted)


@pytest.mark.parametrize("shape", [(128, 128), (70, 33), (5, 9), (40, 3, 20)])
def test_transposes(shape):
    def function(x):
        return nisa.nc_transpose(x, engine=nisa.vector_engine), nisa.nc_transpose(x, dtype=nl.bfloat16)

    x = whole_numbers(*shape)
    for actual in on_tiles(function, x):
        np.testing.assert_array_equal(actual.astype("f4"), x.reshape(shape[0], -1).T)


FLOAT_FUNCTIONS = {
    "operators": lambda m, x, y: (x + y) * 2 - 1 / y + x / y - -x + x**2 + 3 % y + x // y,
    "comparisons": lambda m, x, y: m.where((x > 0) & ~(y >= 2) | (x == y), x, 2.0 - y),
    "columns": lambda m, x, y: m.maximum(y[:, 3:4], x) / y[:, 1:2] - m.subtract(y[:, 0:1], x),
    "rows": lambda m, x, y: m.add(x, y[0:1]) * m.broadcast_to(y[5:6], shape=x.shape) + m.add(x[:, :1], y[:1]),
    "rounding": lambda m, x, y: m.floor(x / 4) + m.ceil(x / 4) + m.trunc(x / 4) + m.fmod(x, y) + m.mod(x, y),
    "functions": lambda m, x, y: m.exp(x) + m.log(y) + m.sqrt(y) + m.cos(x) + m.abs(x) + m.power(y, x) + m.tanh(x),
    "reductions": lambda m, x, y: m.sum(x, 1, keepdims=True) + m.mean(x, 1, keepdims=True) + m.var(x, 1, keepdims=True),
    "a middle axis": lambda m, x, y: m.max(x.reshape((37, 4, 5)), 1) + m.min(y.reshape((37, 5, 4)), -1),
}


@pytest.mark.parametrize("name", FLOAT_FUNCTIONS)
def test_functions_as_in_numpy(name):
    x, y = whole_numbers(37, 20), whole_numbers(37, 20, low=1)
    function = FLOAT_FUNCTIONS[name]
    np.testing.assert_allclose(on_tiles(lambda *tiles: function(nl, *tiles), x, y), function(np, x, y), 1e-4, 1e-4)


def test_integers_stay_exact():
    def function(x, y):
        return x + 1, 7 - x, x + y, (x >> 3) & 255, ~x, x ^ y, y // 7, y % 7

    x, y = (
        whole_numbers(5, 9, dtype=np.int32, low=2**29, high=2**30),
        whole_numbers(5, 9, dtype=np.int32, low=-999, high=999),
    )
    for actual, expected in zip(on_tiles(function, x, y), function(x, y), strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize(
    "first, second, expected",
    [
        (np.int32, np.float16, np.float16),
        (np.float16, ml_dtypes.bfloat16, np.float32),
        (ml_dtypes.float8_e4m3, ml_dtypes.float8_e5m2, ml_dtypes.bfloat16),
        (np.int8, np.uint8, np.int16),
        (np.int32, np.uint32, np.float32),
        (np.int8, 2, np.int32),
        (np.float16, 1.5, np.float32),
        (np.float16, np.float16(2), np.float16),
    ],
)
def test_types_are_promoted_as_documented(first, second, expected):
    arrays = [np.full((2, 3), 2, each) for each in (first, second) if isinstance(each, type)]
    result = on_tiles(lambda x, y=second: nl.add(x, y), *arrays)
    assert result.dtype == expected and (result == 2 + (2 if isinstance(second, type) else second)).all()


def test_softmax_and_norm_under_a_mask():
    def function(x, w):
        _, f = nl.mgrid[0:9, 0:50]
        return nl.softmax(x, 1, mask=f < 31)[:, :31], nl.rms_norm(x, w, 1, 50), nl.all(x > -4, 1)

    x, w = whole_numbers(9, 50), whole_numbers(1, 50)
    weights, normed, all_above = on_tiles(function, x, w)
    np.testing.assert_allclose(weights, np.exp(x[:, :31]) / np.exp(x[:, :31]).sum(1, keepdims=True), 1e-4)
    np.testing.assert_allclose(normed, x / np.sqrt((x * x).mean(1, keepdims=True)) * w, 1e-4)
    np.testing.assert_array_equal(all_above, (x > -4).all(1, keepdims=True))


def test_selections_and_scans():
    def function(x):
        p, f = nl.mgrid[0:40, 0:24]
        total = nl.ndarray((40, 1), nl.float32)
        squares = nisa.activation_reduce(np.square, x, reduce_op=np.add, reduce_res=total, scale=2.0)
        causal = nisa.affine_select(p + 3 > 2 * f, x, -7.0, mask=f >= 4)
        scan = nisa.tensor_tensor_scan(nl.ones((40, 24), nl.float32), x, total, np.multiply, np.add)
        best = nisa.max8(src=x, mask=f < 16)
        return (
            squares,
            causal[:, 4:],
            scan,
            best,
            nisa.iota(100 * p - f, nl.int32),
            nisa.tensor_partition_reduce(np.max, x),
        )

    x = whole_numbers(40, 24)
    p, f = np.mgrid[0:40, 0:24]
    expected = [
        4 * x * x,
        np.where(p + 3 > 2 * f, x, -7)[:, 4:],
        x.cumsum(1) + (4 * x * x).sum(1, keepdims=True),
        np.sort(x[:, :16])[:, :7:-1],
        100 * p - f,
        x.max(0, keepdims=True),
    ]
    for actual, wanted in zip(on_tiles(function, x), expected, strict=True):
        np.testing.assert_array_equal(actual, wanted)


def test_indices_that_are_known_at_run_time():
    def kernel(table, rows):
        chosen = nl.load(rows)
        p, f = nl.arange(45)[:, None], nl.arange(6)[None, :]
        gathered = nl.zeros((45, 6), table.dtype)
        gathered[...] = nl.load(table[1, chosen[p, 0], 2 * f + 1], mask=p < 40)
        one = nl.load(table[0, nl.ds(chosen[0, 1], 3), :])
        tile = nl.load(table[0, :100])
        shifted = nisa.tensor_copy_dynamic_src(tile[nl.arange(100)[:, None], chosen[0, 2] + f])
        totals = output((300, 6))
        nl.store(totals, 1.0)
        nl.atomic_rmw(totals[chosen[p, 0], f], gathered, np.add)
        pairs = nl.load(table[0, chosen[:, :2].reshape((45, 2, 1)), nl.arange(13)[None, None, :]])
        return stored(gathered), stored(one), stored(shifted), totals, stored(pairs)

    table = whole_numbers(2, 300, 13, high=99)
    rows = np.stack([random.permutation(300)[:45], np.full(45, 17), np.full(45, 5)], 1).astype(np.int32)
    gathered = table[1, rows[:, 0], 1::2] * (np.arange(45) < 40)[:, None]
    totals = np.ones((300, 6), "f4")
    totals[rows[:, 0]] += gathered
    expected = [gathered, table[0, 17:20], table[0, :100, 5:11], totals, table[0, rows[:, :2]]]
    for actual, wanted in zip(nki.jit(kernel)(table, rows), expected, strict=True):
        np.testing.assert_array_equal(actual, wanted)


def test_rows_with_the_same_index_all_add():
    def kernel(values, rows):
        totals = output((4, 8))
        nl.store(totals, 0)
        nl.atomic_rmw(totals[nl.load(rows), nl.arange(8)[None, :]], nl.load(values), np.add)
        return totals

    values, rows = whole_numbers(64, 8), whole_numbers(64, 1, dtype=np.int32, low=0, high=4)
    np.testing.assert_array_equal(nki.jit(kernel)(values, rows), np.eye(4)[rows[:, 0]].T @ values)


def test_a_tensor_that_is_larger_than_its_memory():
    def kernel(x):
        wide = nl.ndarray((2, 70_000), nl.float32)
        sums = nl.zeros((2, 20, 512), nl.float32, buffer=nl.psum)
        result = output(x.shape)
        for start in nl.affine_range(0, 70_000, 7000):
            wide[:, start : start + 7000] = nl.load(x[:, start : start + 7000])
            nl.store(result[:, start : start + 7000], wide[:, start : start + 7000] * 2)
        ones = nl.ones((2, 2), nl.float32)
        products = output((2, 20, 512))
        for n in nl.affine_range(20):
            sums[:, n, :] += nisa.nc_matmul(ones, nl.load(x[:, nl.ds(n * 512, 512)]))
            nl.store(products[:, n], sums[:, n])
        return result, products

    x = whole_numbers(2, 70_000)
    doubled, products = nki.jit(kernel)(x)
    np.testing.assert_array_equal(doubled, 2 * x)
    np.testing.assert_array_equal(products[1].ravel(), x.sum(0)[: 20 * 512])


def test_loop_reduce_and_loop_indices():
    def kernel(x):
        largest = nl.ndarray((4, 2, 8), nl.float32)
        total = nl.ones((4, 8), nl.float32)
        late = nl.zeros((4, 8), nl.float32)
        for i in nl.affine_range(5):
            tile = nl.load(x[i])
            for half in nl.affine_range(2):
                largest[:, half] = nl.loop_reduce(tile - 9, np.max, [i])
            total = nl.loop_reduce(tile, np.add, [i], mask=i != 2)
            if ~(2 * i < 5):
                late += tile
        return stored(largest), stored(total), stored(late)

    x = whole_numbers(5, 4, 8)
    largest, total, late = nki.jit(kernel)(x)
    np.testing.assert_array_equal(largest, np.stack([x.max(0) - 9] * 2, 1))
    np.testing.assert_array_equal(total, 1 + x.sum(0) - x[2])
    np.testing.assert_array_equal(late, x[3:].sum(0))


def test_direct_allocation_shares_places():
    def kernel(x):
        address = 0
        result = output(x.shape)
        for section in nl.sequential_range(3):
            place = ncc.sbuf.mod_alloc(base_addr=address, num_free_tiles=(2,))
            address += 100_000
            held = nl.ndarray((4, nl.par_dim(8), 16), nl.float32, buffer=place)
            for n in nl.affine_range(4):
                held[n] = nl.load(x[section, n])
            for n in nl.affine_range(4):
                nl.store(result[section, n], held[n])
        return result

    x = whole_numbers(3, 4, 8, 16)
    np.testing.assert_array_equal(nki.jit(kernel)(x), x[:, [2, 3, 2, 3]])
    np.testing.assert_array_equal(ncc.force_auto_alloc(nki.jit(kernel))(x), x)
