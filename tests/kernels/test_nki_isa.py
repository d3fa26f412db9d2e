"""The vector, scalar and GpSimd instructions of nki.isa, against NumPy and SciPy."""

import nki.isa as nisa
import nki.language as nl
import numpy as np
import pytest
from ml_dtypes import bfloat16
from nki_bench import RNG, close, into, normal, on_tiles, same
from scipy.special import erf, expit

F32, CMD = nl.float32, nisa.reduce_cmd


def slope(function):
    return lambda x: (function(x + 1e-5) - function(x - 1e-5)) / 2e-5


def gelu(x):
    return x * (1 + erf(x / 2**0.5)) / 2


FUNCTIONS = {
    nl.gelu: gelu,
    nl.gelu_dx: slope(gelu),
    nl.gelu_apprx_tanh: lambda x: x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
    nl.gelu_apprx_sigmoid: lambda x: x * expit(1.702 * x),
    nl.gelu_apprx_sigmoid_dx: slope(lambda x: x * expit(1.702 * x)),
    nl.silu_dx: slope(lambda x: x * expit(x)),
    nl.erf_dx: slope(erf),
    nl.softplus: lambda x: np.logaddexp(0, x),
    nl.mish: lambda x: x * np.tanh(np.logaddexp(0, x)),
    nl.reciprocal: lambda x: 1 / x,
}


def test_activation_functions():
    x = np.concatenate([normal(127, 500) * 4, normal(127, 50) * 100, normal(127, 50) / 1000], axis=1)
    results = on_tiles(lambda t: tuple(into(t.shape, F32, nisa.activation, op, t) for op in FUNCTIONS), x)
    for result, function in zip(results, FUNCTIONS.values(), strict=True):
        close(result, function(x.astype(np.float64)), 2e-6)


def test_the_scalar_engine_accumulates_across_instructions():
    def body(x, scale, bias):
        total = nl.ndarray((5, 1), F32)
        first = into(x.shape, F32, nisa.activation, nl.exp, x, bias, scale, nl.add, None, CMD.reset_reduce)
        into(x.shape, F32, nisa.activation, nl.tanh, x)
        into(x.shape, F32, nisa.activation, nl.square, x, reduce_op=nl.add, reduce_res=total, reduce_cmd=CMD.reduce)
        return first, total

    x, scale, bias = normal(5, 129), normal(5, 1), normal(5, 1)
    first, total = on_tiles(body, x, scale, bias)
    close(first, np.exp(x * scale + bias))
    close(total, (np.exp(x * scale + bias) + x * x).sum(1, keepdims=True))


def test_instructions_of_trn3():
    def body(x, column):
        largest, total = nl.ndarray((5, 1), F32), nl.ndarray((5, 1), F32)
        fold = {"reduce_op": nl.maximum, "reduce_res": largest, "reduce_cmd": CMD.reset_reduce}
        leaky = into(x.shape, F32, nisa.activate2, nl.prelu, x, column, 0.5, nl.multiply, nl.subtract, 0.1, **fold)
        return leaky, largest, into(x.shape, F32, nisa.exponential, x, column, total, CMD.load_reduce, 2.0), total

    x, column = normal(5, 33), normal(5, 1)
    leaky, largest, exponentials, total = on_tiles(body, x, column, target="trn3")
    expected = np.maximum(x * column - 0.5, 0.1 * (x * column - 0.5))
    close(leaky, expected)
    close(largest, expected.max(1, keepdims=True))
    close(exponentials, np.exp(x - column))
    close(total, 2 + np.exp(x - column).sum(1, keepdims=True))


@pytest.mark.parametrize("target", ["trn1", "trn2", "trn3"])
def test_tensor_scalar(target):
    def body(x, c):
        forms = [
            (nl.subtract, c, True, nl.maximum, 0.25),
            (nl.multiply, 3.0, False, nl.add, c, False, nisa.engine.scalar),
            (nl.reciprocal, None),
        ]
        if target == "trn3":
            forms += [(nl.square, None, False, nl.subtract, 1.0, True), (nl.relu, 0)]
        fused = into(x.shape, F32, nisa.scalar_tensor_tensor, x, nl.multiply, c, nl.subtract, x, reverse1=True)
        return *(into(x.shape, F32, nisa.tensor_scalar, x, *form) for form in forms), fused

    x, c = normal(127, 3, 5), normal(127, 1)
    k = c[..., None]
    expected = [
        np.maximum(k - x, 0.25),
        3 * x + k,
        1 / x,
        *[1 - x * x, np.maximum(x, 0)] * (target == "trn3"),
        x - x * k,
    ]
    for result, wanted in zip(on_tiles(body, x, c, target=target), expected, strict=True):
        close(result, wanted)


def test_32_bit_integers_are_exact():
    def body(a, b):
        tiles = [
            into(a.shape, nl.int32, nisa.tensor_tensor, a, b, op) for op in (nl.multiply, nl.maximum, nl.bitwise_xor)
        ]
        shifted = into(a.shape, nl.int32, nisa.tensor_scalar, a, nl.right_shift, 3, op1=nl.bitwise_or, operand1=b[:, 0])
        return *tiles, shifted, into(a.shape, nl.int32, nisa.tensor_scalar, a, nl.multiply, 3, op1=nl.add, operand1=-1)

    a, b = RNG.integers(-(2**31), 2**31, (2, 5, 9), dtype=np.int32)
    expected = [a * b, np.maximum(a, b), a ^ b, (a.view(np.uint32) >> 3).view(np.int32) | b[:, :1], a * 3 - 1]
    for result, wanted in zip(on_tiles(body, a, b), expected, strict=True):
        same(result, wanted)


def test_views_that_no_instruction_can_walk_are_staged():
    def body(x, y):
        result = nl.ndarray((32, 2, 3, 4, 5, 6), F32)
        nisa.scalar_tensor_tensor(result.permute((0, 5, 4, 3, 2, 1)), x[32:], nl.add, 1.0, nl.multiply, y[:, ::-1])
        return result

    x, y = normal(64, 6, 5, 4, 3, 2), normal(32, 6, 5, 4, 3, 2)
    close(on_tiles(body, x, y), ((x[32:] + 1) * y[:, ::-1]).transpose(0, 5, 4, 3, 2, 1))


def test_rows_of_more_than_65535_elements():
    x = RNG.integers(0, 100, (1, 65537), dtype=np.uint8)
    same(on_tiles(lambda t: nl.copy(t[:, ::-1]), x), x[:, ::-1])


def test_scans():
    def body(a, b, start):
        running = into(a.shape, F32, nisa.tensor_scalar_cumulative, a, nl.multiply, nl.add, 2.0, start, CMD.load_reduce)
        return into(a.shape, F32, nisa.tensor_tensor_scan, a, b, start, nl.multiply, nl.add), running

    a, b, start = normal(5, 129), normal(5, 129), normal(5, 1)
    scanned, running = on_tiles(body, a, b, start)
    state = start[:, 0].astype(np.float64)
    close(scanned, np.stack([state := a[:, n] * state + b[:, n] for n in range(129)], 1), 1e-4)
    close(running, start + np.cumsum(2 * a, 1), 1e-4)


def test_reductions_and_statistics():
    def body(x, bits):
        stats, total = nl.ndarray((127, 3, 6), F32), nl.ndarray((127, 1), F32)
        for n in range(3):
            nisa.bn_stats(stats[:, n], x[:, n])
        into(x.shape, F32, nisa.tensor_scalar_reduce, x, nl.add, 1.0, nl.maximum, total, reduce_res_negate=True)
        return (
            into((127, 3), F32, nisa.tensor_reduce, nl.add, x, 2, negate=True),
            into((127, 1), F32, nisa.tensor_reduce, nl.minimum, x.permute((0, 2, 1)), (1, 2)),
            into((1, 3, 67), F32, nisa.tensor_partition_reduce, nl.average, x),
            into((1, 4), nl.uint32, nisa.tensor_partition_reduce, nl.bitwise_or, bits),
            into((127, 2), F32, nisa.bn_aggr, stats),
            total,
        )

    x, bits = normal(127, 3, 67), (1 << RNG.integers(0, 32, (5, 4))).astype(np.uint32)
    flat = x.reshape(127, -1)
    expected = [
        -x.sum(2),
        flat.min(1, keepdims=True),
        x.mean(0, keepdims=True),
        np.bitwise_or.reduce(bits, keepdims=True),
    ]
    expected += [np.stack([flat.mean(1), flat.var(1)], 1), -1 - flat.max(1, keepdims=True)]
    for result, wanted in zip(on_tiles(body, x, bits), expected, strict=True):
        close(result, wanted)


def test_ramps_and_selections():
    def body(x, mask, low, high):
        first, second, kept, filled = (
            nl.ndarray((5, 1), F32),
            nl.ndarray((5, 1), F32),
            nl.copy(x),
            nl.copy(x, nl.bfloat16),
        )
        nisa.tensor_copy_predicated(kept, nl.negative(x), mask, reverse_pred=True)
        nisa.tensor_copy_predicated(filled, 7.0, mask)
        return (
            into((5, 12), nl.int32, nisa.iota, [[100_000, 3], [-1, 4]], 7, 2),
            into(x.shape, F32, nisa.affine_select, [[1, 12]], -1, x, 9.0, nl.less_equal),
            into(x.shape, F32, nisa.select_reduce, mask, x, -9.0, first, CMD.reset_reduce),
            into(
                x.shape,
                F32,
                nisa.range_select,
                x,
                nl.greater_equal,
                nl.less,
                low,
                high,
                reduce_res=second,
                range_start=2,
            ),
            first,
            second,
            kept,
            filled,
        )

    x, mask = normal(5, 12), RNG.integers(0, 2, (5, 12), dtype=np.uint8)
    rows, columns = np.ogrid[:5, :12]
    selected = np.where(mask, x, -9)
    ranged = np.where((columns + 2 >= rows) & (columns + 2 < rows + 4), x, np.finfo(np.float32).min)
    expected = [7 + 2 * rows + columns // 4 * 100_000 - columns % 4, np.where(columns <= rows, x, 9), selected, ranged]
    expected += [selected.max(1, keepdims=True), ranged.max(1, keepdims=True), np.where(mask, x, -x)]
    results = on_tiles(body, x, mask, rows.astype(np.float32), rows.astype(np.float32) + 4)
    for result, wanted in zip(results, [*expected, np.where(mask, 7, x).astype(bfloat16)], strict=True):
        same(result, wanted)


def test_top_eight_and_the_documented_order_of_equal_values():
    def body(x, values):
        positions = nl.ndarray((1, 8), nl.uint32)
        replaced = into(x.shape, F32, nisa.nc_match_replace8, x, values, -1.0, positions)
        return (
            into((1, 8), F32, nisa.max8, x),
            into((1, 8), nl.uint16, nisa.nc_find_index8, x, values),
            replaced,
            positions,
        )

    largest, found, replaced, positions = on_tiles(
        body, np.float32([[1, 2, 3, 4] + [8] * 7]), np.float32([[3] + [8] * 7])
    )
    same(largest, [[8] * 7 + [4]])
    same(found, [[2, 4, 5, 6, 7, 8, 9, 10]])
    same(replaced, [[1, 2, -1, 4] + [-1] * 7])
    same(positions, [[2, 10, 9, 8, 7, 6, 5, 4]])


@pytest.mark.parametrize("length", [5, 512, 4097])
def test_gathers(length):
    def body(x, own, shared):
        return into(own.shape, F32, nisa.nc_n_gather, x, own), into((32, 40), F32, nisa.local_gather, x, shared, 2, 20)

    x = normal(32, length)
    own, shared = RNG.integers(0, length, (32, 7), np.uint32), RNG.integers(0, length - 1, (32, 2), np.uint16)
    each, grouped = on_tiles(body, x, own, shared)
    same(each, np.take_along_axis(x, own, 1))
    for rows in (slice(0, 16), slice(16, 32)):
        same(grouped[rows], x[rows][:, (shared[rows].T.reshape(-1)[:20, None] + [0, 1]).reshape(-1)])


def test_indirect_views_of_trn3():
    def body(x, index):
        scattered = nl.zeros_like(x)
        gathered = into((32, 20), F32, nisa.tensor_scalar, x.indirect(index, 20), nl.multiply, 2.0)
        nisa.tensor_copy(scattered.indirect(index, 20), gathered)
        return gathered, scattered

    x, offsets = normal(32, 50), RNG.permutation(50)[:32]
    gathered, scattered = on_tiles(body, x, np.tile(offsets.reshape(2, 16).T, (2, 1)).astype(np.uint16), target="trn3")
    same(gathered, 2 * x[:, offsets[:20]])
    same(scattered, 2 * x * np.isin(np.arange(50), offsets[:20]))


def test_shuffles_leave_other_partitions_alone():
    def body(x, y):
        nisa.nc_stream_shuffle(y[:40], x[:40], [255] + [0] * 31)
        return y

    x, y = normal(64, 5), normal(64, 5)
    expected = y.copy()
    expected[1:32], expected[33:40] = x[0], x[32]
    same(on_tiles(body, x, y), expected)


def test_nonzero_and_sequence_bounds():
    def body(ids):
        return into((1, 9), nl.int32, nisa.nonzero_with_count, ids, 16), into((1, 2, 8), F32, nisa.sequence_bounds, ids)

    found, bounds = on_tiles(body, np.int32([[4, 4, 0, 2**24, 2**24 + 1, 2**24 + 1, 0, 0]]))
    same(found, [[16, 17, 19, 20, 21, -1, -1, -1, 5]])
    same(bounds, [[[0, 0, 8, 3, 4, 4, 8, 8], [2, 2, -1, 4, 6, 6, -1, -1]]])


@pytest.mark.filterwarnings("ignore:.*a NaN arises")
@pytest.mark.parametrize("k", [1, 11, 32, 37])
def test_topk(k):
    def body(x):
        values, positions = nl.zeros((32, k), nl.bfloat16), nl.zeros((32, k), nl.uint32)
        nisa.topk(values, positions, x, 42)
        return values, positions

    def listed(result):
        return result.reshape(2, 16, k).transpose(0, 2, 1).reshape(2, -1)[:, :k]

    lists = np.stack([RNG.permutation(48) for _ in range(2)]).astype(bfloat16)
    values, positions = on_tiles(body, lists.reshape(2, 3, 16).transpose(0, 2, 1).reshape(32, 3))
    same(listed(values), np.sort(lists[:, :42].astype(np.float32))[:, -k:])
    same(listed(positions), np.argsort(lists[:, :42].astype(np.float32))[:, -k:])


def test_random_numbers():
    def body(seed):
        draws = []
        for _ in range(2):
            nl.random_seed(seed)
            draws.append(nl.rand((128, 512), F32))
        nisa.rand_set_state(nl.full((128, 6), 7, nl.uint32))
        state = into((128, 6), nl.uint32, nisa.rand_get_state)
        for _ in range(2):
            nisa.rand_set_state(state)
            draws.append(into((128, 64), nl.uint16, nisa.rng, nisa.engine.gpsimd))
        return *draws, nl.dropout(nl.ones((128, 512), F32), 0.25), into((128, 512), F32, nisa.rand2, 2.0, 5.0)

    first, again, bits, bits_again, kept, ranged = on_tiles(body, np.int32([[42]]), target="trn3")
    same(first, again)
    same(bits, bits_again)
    assert 0 <= first.min() and first.max() < 1 and abs(first.mean() - 0.5) < 0.01 and abs(first.var() - 1 / 12) < 0.01
    assert len(np.unique(bits)) > 7000 and abs(kept.mean() - 0.75) < 0.01
    assert 2 <= ranged.min() < 2.01 and 4.99 < ranged.max() <= 5
