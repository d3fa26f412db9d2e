"""The first generation of NKI, `neuronxcc.nki`, against NumPy."""

import importlib.util
import inspect
import math
import re
from pathlib import Path

import ml_dtypes
import neuronxcc.nki as nki
import neuronxcc.nki.compiler as ncc
import neuronxcc.nki.isa as nisa
import neuronxcc.nki.language as nl
import neuronxcc.nki.nccl as nccl
import neuronxcc.nki.typing as nt
import numpy as np
import opentrn
import pytest
from nki.isa import NkiValidationError
from nki_bench import saying

random = np.random.default_rng(0)
pytestmark = pytest.mark.filterwarnings("error")


def whole_numbers(*shape, dtype=np.float32, low=-4, high=5):
    return random.integers(low, high, shape).astype(dtype)


def output(shape, dtype=np.float32):
    return nl.ndarray(shape, dtype, buffer=nl.shared_hbm)


def stored(tile):
    result = output(tile.shape, tile.dtype)
    nl.store(result, tile)
    return result


def on_tiles(function, *arrays, **options):
    """Runs a function of tiles."""

    def kernel(*tensors):
        tiles = function(*map(nl.load, tensors))
        return [*map(stored, tiles)] if isinstance(tiles, tuple) else stored(tiles)

    return nki.jit(kernel, **options)(*arrays)


def instructions(kernel, *arrays):
    counts = {}
    for each in nki.jit(kernel).profile(*arrays)["classes"]:
        counts[each["opcode"]] = counts.get(each["opcode"], 0) + each["count"]
    return counts


def tiled_matmul(left, right):
    """`left.T @ right` for any sizes, with block dimensions and masks."""
    (depth, rows), columns = left.shape, right.shape[1]
    result = output((rows, columns))
    k, m = nl.mgrid[0:128, 0:128]
    _, n = nl.mgrid[0:128, 0:512]
    p, f = nl.mgrid[0:128, 0:512]
    steps = math.ceil(depth / 128)
    for i in nl.affine_range(math.ceil(rows / 128)):
        held = nl.ndarray((steps, nl.par_dim(128), 128), left.dtype)
        for s in nl.affine_range(steps):
            held[s, k, m] = nl.load(left[s * 128 + k, i * 128 + m], mask=(s * 128 + k < depth) & (i * 128 + m < rows))
        for j in nl.affine_range(math.ceil(columns / 512)):
            total = nl.zeros((128, 512), nl.float32, buffer=nl.psum)
            for s in nl.affine_range(steps):
                inside = (s * 128 + p < depth) & (j * 512 + n < columns)
                moving = nl.load(right[s * 128 + p, j * 512 + n], mask=inside)
                total += nisa.nc_matmul(held[s][(s * 128 + k < depth) & (i * 128 + m < rows)], moving[inside])
            wanted = (i * 128 + p < rows) & (j * 512 + f < columns)
            nl.store(result[i * 128 + p, j * 512 + f], nl.copy(total, mask=wanted), mask=wanted)
    return result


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


def random_mask(rng, axes, shape):
    """The same formula of index tiles or of NumPy's, given the same generator."""

    def comparison():
        steps = rng.integers(-3, 4, len(shape)) * (np.arange(len(shape)) == rng.integers(len(shape)))
        steps = rng.integers(-2, 3, len(shape)) if rng.random() < 0.25 else steps
        value = sum(axis * int(step) for axis, step in zip(axes, steps, strict=True))
        limit = int(steps @ rng.integers(0, shape))
        return [value < limit, value <= limit, value > limit, value >= limit, value != limit, value == limit][
            rng.choice(6, p=[0.25, 0.25, 0.2, 0.2, 0.05, 0.05])
        ]

    first, second = comparison(), comparison()
    return [first, first & second, first & second, first | second, ~(first & second)][rng.integers(5)]


@pytest.mark.parametrize("seed", range(40))
def test_masks_of_any_form(seed):
    rng = np.random.default_rng(seed)
    shape = (int(rng.choice([1, 5, 33, 97, 128])), *map(int, rng.integers(1, 12, rng.integers(1, 3))))
    grid = tuple(slice(0, size) for size in shape)
    free = tuple(range(1, len(shape)))

    def kernel(x):
        axes = nl.mgrid[grid]
        mask = random_mask(np.random.default_rng(seed), axes, shape)
        tile = nl.load(x)
        loaded, computed, copied = (nl.full(shape, -9, nl.float32) for _ in range(3))
        loaded[...] = nl.load(x[axes], mask=mask)
        computed[...] = nl.add(tile, tile, mask=mask)
        computed += nl.multiply(tile, 3.0, mask=mask)
        copied[...] = nl.copy(tile, mask=mask)
        totals = nl.zeros((shape[0], 1), nl.float32)
        totals[...] = nl.sum(tile, free, mask=mask)
        sparse = output(shape)
        nl.store(sparse, -9)
        nl.store(sparse[axes], tile, mask=mask)
        return (
            stored(loaded),
            stored(computed),
            stored(copied),
            sparse,
            stored(nl.where(mask, tile, -9)),
            stored(totals),
        )

    x = whole_numbers(*shape)
    holds = random_mask(np.random.default_rng(seed), np.mgrid[grid], shape)
    *results, totals = nki.jit(kernel)(x)
    for actual, factor in zip(results, [1, 5, 1, 1, 1], strict=True):
        np.testing.assert_array_equal(actual, np.where(holds, factor * x, -9))
    np.testing.assert_array_equal(totals[:, 0], (x * holds).sum(free))


@pytest.mark.parametrize("seed", range(40))
def test_index_tiles_of_any_form(seed):
    """Each index may leave its tensor, and a mask keeps the load inside. The view is then indexed again."""
    rng = np.random.default_rng(seed)
    sizes = tuple(map(int, rng.integers(3, 40, rng.integers(1, 4))))
    shape = (int(rng.choice([1, 7, 64, 128])), *map(int, rng.integers(1, 7, 2)))
    grid = tuple(slice(0, size) for size in shape)
    steps = rng.integers(-2, 3, (len(sizes), 3)) * (rng.random((len(sizes), 3)) < 0.5)
    starts = rng.integers(0, sizes)

    def indices(axes):
        return [
            int(start) + sum(a * int(s) for a, s in zip(axes, row, strict=True))
            for start, row in zip(starts, steps, strict=True)
        ]

    def inside(positions):
        mask = True
        for position, size in zip(positions, sizes, strict=True):
            mask = (position >= 0) & (position < size) & mask
        return mask

    def kernel(x):
        p, a, b = nl.mgrid[grid]
        tile = nl.zeros(shape, x.dtype)
        backwards = shape[1] - 1 - a
        view = x[tuple(indices((p, a, b)))]
        tile[p, backwards, b] = nl.load(view[p, backwards, b], mask=inside(indices((p, backwards, b))))
        return stored(tile[:, ::-1, ::2] + 1)

    x = whole_numbers(*sizes, high=99)
    positions = indices(np.mgrid[grid])
    expected = np.where(
        inside(positions), x[tuple(np.clip(each, 0, n - 1) for each, n in zip(positions, sizes, strict=True))], 0
    )
    np.testing.assert_array_equal(nki.jit(kernel)(x), expected[:, ::-1, ::2] + 1)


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


@pytest.mark.parametrize("grid, cores", [((4, 3), 1), ((nl.nc(2) * 2, 3), 2), ((nl.spmd_dim(2, nl.nc(2)), 3), 2)])
def test_launch_grids(grid, cores):
    @nki.jit
    def kernel(x):
        result = output(x.shape)
        i, j = nl.program_id(0), nl.program_id(1)
        assert (nl.program_ndim(), nl.num_programs(), nl.num_programs(axes=1)) == (2, 12, 3)
        nl.store(result[i, j], nl.load(x[i, j]) + (10 * i + j))
        return result

    x = whole_numbers(4, 3, 2, 5)
    np.testing.assert_array_equal(kernel[grid](x), x + np.add.outer([0, 10, 20, 30], [0, 1, 2])[..., None, None])
    assert kernel[grid].compile(x).model.cores == cores


def test_a_reduction_over_two_cores():
    @nki.jit
    def kernel(x):
        result = output(x.shape)
        nl.store(result[nl.program_id(0)], nl.all_reduce(nl.load(x[nl.program_id(0)]), np.add, 0))
        return result

    x = whole_numbers(2, 8, 8)
    np.testing.assert_array_equal(kernel[nl.nc(2)](x), [x.sum(0)] * 2)
    with pytest.raises(NkiValidationError, match="not supported.*same core"):
        kernel[2](x)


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


def test_results_in_arguments():
    @nki.trace
    def increment(source, target):
        nl.store(target, nl.load(source) + 1)

    def in_place(x: nt.mutable_tensor):
        increment(x, x)
        return x

    x, y = whole_numbers(3, 3), np.zeros((3, 3), "f4")
    nki.simulate_kernel(increment, x, y)
    np.testing.assert_array_equal(nki.baremetal(in_place)(y), x + 2)


def test_a_kernel_follows_its_globals():
    factors = [2.0]
    kernel = nki.jit(lambda x: stored(nl.load(x) * factors[0]))
    x = whole_numbers(2, 2, low=1)
    first = kernel(x)
    factors[0] = 3.0
    np.testing.assert_array_equal([first, kernel(x)], [2 * x, 3 * x])


def test_benchmark_and_profile_say_that_they_model(tmp_path, capfd):
    left, right = whole_numbers(256, 128), whole_numbers(256, 512)
    timed = nki.benchmark(warmup=1, iters=2, save_neff_name=tmp_path / "k.neff")(tiled_matmul)
    np.testing.assert_array_equal(timed[1](left, right), left.T @ right)
    latency = timed.benchmark_result.nc_latency.get_latency_percentile(99)
    assert latency == pytest.approx(opentrn.load(tmp_path / "k.neff").profile().total_ns / 1000, abs=1e-3)
    assert "modelled" in capfd.readouterr().err
    assert timed(nt.tensor[[512, 128], nl.float32], nt.tensor[[512, 512], nl.float32]) is None
    assert timed.benchmark_result.nc_latency.get_latency_percentile(50) > latency
    profiled = nki.profile(tiled_matmul, working_directory=str(tmp_path / "p"), num_execs=4, profile_nth=2)
    profiled(left, right)
    assert {path.name for path in (tmp_path / "p").rglob("*.*")} == {
        "file.neff",
        *(f"profile_exec_{n}{end}" for n in (2, 4) for end in (".ntff", "_profile_full.json")),
    }
    with pytest.raises(NkiValidationError, match="exists already"):
        profiled(left, right)


def test_a_profile_names_the_line_of_an_instruction_that_waited():
    def kernel(x):
        tile = nl.ndarray(x.shape, x.dtype)
        inverse = nisa.reciprocal(nl.load(x))
        tile[...] = inverse
        return stored(tile)

    sources = nki.jit(kernel).profile(np.ones((128, 2048), "f4"))["costliest_sources"]
    assert sources[0]["source"].endswith(f"{Path(__file__).name}:{kernel.__code__.co_firstlineno + 2}")


def test_collectives():
    groups = [[0, 1]]

    @nki.jit
    def kernel(x):
        total, joined, part, swapped, passed = (output((4, n)) for n in (6, 12, 3, 6, 6))
        nccl.all_reduce(op=np.add, srcs=[x], dsts=[total], replica_groups=groups)
        nccl.all_gather(srcs=[x], dsts=[joined], replica_groups=groups, all_gather_dim=1)
        nccl.reduce_scatter(op=np.add, srcs=[x], dsts=[part], replica_groups=groups, reduce_scatter_dim=1)
        nccl.all_to_all(np.add, [x], [swapped], groups, 1, 1)
        nccl.collective_permute(dst=passed[:, :], src=x, source_target_pairs=[(0, 1), (1, 0)])
        return total, joined, part, swapped, passed

    x = whole_numbers(2, 4, 6)
    for rank, results in enumerate(opentrn.on_ranks(2, lambda rank: kernel(x[rank]))):
        own = x[:, :, 3 * rank : 3 * rank + 3]
        for actual, wanted in zip(
            results, [x.sum(0), np.hstack(x), own.sum(0), np.hstack(own), x[1 - rank]], strict=True
        ):
            np.testing.assert_array_equal(actual, wanted)


P, F = nl.arange(128)[:, None], nl.arange(64)[None, :]


def too_wide(x):
    target = nl.ndarray((128, 1024), nl.float32, buffer=nl.psum)
    product = nisa.nc_matmul(nl.load(x), nl.zeros((128, 1024), nl.float32))  # The error is here.
    target[...] = product


BROKEN = [
    ("indices 1 to 128 are out of bounds for dimension 0 of `x`", lambda x: nl.load(x[P + 1, F])),
    ("indices 32 to 71 are out of bounds for dimension 1", lambda x: nl.load(x[P, F + 32], mask=F < 40)),
    ("indices 0 to 99 are out of bounds", lambda x: nl.load(x[:, 0:100])),
    ("more than the chip's 128", lambda x: nl.load(x.reshape((256, 32)))),
    ("is in HBM", lambda x: nl.exp(x)),
    ("must be in HBM", lambda x: nl.load(nl.load(x))),
    ("cannot be mixed", lambda x: nl.load(x[P, :])),
    ("one dimension", lambda x: nl.load(x)[nl.arange(4), 0]),
    ("control flow", lambda x: 1 if P > 3 else 0),
    ("not affine", lambda x: nl.load(x[P, F % 5])),
    ("index those before it", lambda x: nl.exp(nl.zeros((2, nl.par_dim(4), 4), nl.float32))),
    ("only the first dimension", lambda x: nl.exp(nl.load(x)[F, nl.arange(8)[:, None]])),
    ("starts at partition 5", lambda x: nl.exp(nl.load(x)[5:9])),
    ("partitions must match", lambda x: nisa.tensor_tensor(nl.load(x), nl.load(x[:1]), nl.add)),
    ("cannot be reduced", lambda x: nl.sum(nl.load(x), 0)),
    ("DMA cannot reach", lambda x: nisa.dma_copy(dst=output((64, 128)), src=nl.transpose(nl.load(x)))),
    ("cannot have a first value", lambda x: nl.zeros((2, 2), nl.float32, buffer=nl.shared_hbm)),
    ("`x` is immutable", lambda x: (nl.store(x, 0), x)),
    ("another with a grid", lambda x: nki.trace(stored)[2](x)),
    ("at most 128 and 512", too_wide),
]


@pytest.mark.parametrize("message, function", BROKEN)
def test_a_broken_kernel_fails_at_its_line(message, function):
    with pytest.raises(NkiValidationError, match=saying(re.escape(message))) as raised:
        nki.jit(function)(np.ones((128, 64), "f4"))
    lines, first = inspect.getsourcelines(function)
    line = first + next((n for n, text in enumerate(lines) if "The error is here" in text), 0)
    assert (raised.value.file, raised.value.line) == (__file__, line)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: stored(nl.sum(nl.load(x[P, F], mask=F < 50), 1)),
        lambda x: stored(nl.ndarray((2, nl.par_dim(8), 8), nl.float32)[1]),
        lambda x: stored(nl.matmul(nl.load(x[P, F], mask=P < 100), nl.load(x), transpose_x=True)),
        lambda x: stored(nl.load(x[nisa.iota(P + 1, nl.int32), F])),
    ],
)
def test_garbage_fails_the_run(function):
    with pytest.raises(opentrn.ProgramError, match="uninitialized|out-of-bounds"):
        nki.simulate_kernel(function, np.ones((128, 64), "f4"))


@pytest.mark.skipif(importlib.util.find_spec("nki_samples") is not None, reason="the sample kernels are installed")
def test_the_sample_kernels_say_where_they_are():
    with pytest.raises(ModuleNotFoundError, match="nki-samples"):
        import neuronxcc.nki.kernels.attention  # noqa: F401
