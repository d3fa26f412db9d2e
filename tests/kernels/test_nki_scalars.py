"""Scalars, branches on the chip and run-time access patterns, against Python's integers and NumPy."""

import re

import nki
import nki.isa as nisa
import nki.language as nl
import numpy as np
import opentrn
import pytest
from nki_bench import close, hbm, normal, on_tiles, ps, run, same, saying, sb, to_hbm

pytestmark = pytest.mark.filterwarnings("error")


def scalars(tile):
    return [nisa.scalar_load(tile[0:1, n : n + 1]) for n in range(tile.shape[1])]


def stored(values):
    tile = sb(1, len(values), dtype=values[0].dtype)
    for n, value in enumerate(values):
        nisa.scalar_store(tile[0:1, n : n + 1], value, engine=nisa.engine.sync)
    return tile


def ints(*values, dtype=np.int32):
    return np.array([values], dtype)


def wrapped(values, dtype):
    bits = 8 * np.dtype(dtype).itemsize
    return np.array([[value % 2**bits for value in values]], f"u{bits // 8}").view(dtype)


ARITHMETIC = [nl.add, nl.subtract, nl.multiply, nl.divide, nl.fmod, nl.maximum, nl.minimum]
COMPARISONS = [nl.less, nl.less_equal, nl.greater, nl.greater_equal, nl.equal, nl.not_equal]


@pytest.mark.parametrize(
    ("dtype", "a", "b"),
    [
        (np.int32, -17, 4),
        (np.int32, 2**31 - 1, -(2**31)),
        (np.int32, 100_000, 100_000),
        (np.uint32, 2**32 - 3, 7),
        (np.uint32, 2**24 + 1, 2**31 + 5),
    ],
)
def test_every_operation_is_exact_with_a_scalar_or_an_integer_on_either_side(dtype, a, b):
    def body(tile):
        x, y = scalars(tile)
        pairs = [(x, y), (x, b), (a, y)]
        groups = (ARITHMETIC, COMPARISONS)
        return tuple(stored([nisa.scalar_alu(*pair, op) for pair in pairs for op in ops]) for ops in groups)

    results, truths = on_tiles(body, ints(a, b, dtype=dtype))
    rest = int(np.fmod(a, b))
    expected = [a + b, a - b, a * b, (a - rest) // b, rest, max(a, b), min(a, b)]
    same(results, wrapped(3 * expected, dtype))
    same(truths, ints(*3 * [a < b, a <= b, a > b, a >= b, a == b, a != b]))
    assert [nisa.scalar_alu(a, b, op) for op in ARITHMETIC] == expected


def test_scalars_of_64_bits():
    def body(tile):
        x, y = scalars(tile)
        return stored([(x + 12345) * 3, x * y, y - x, -x, 2**50 - y])

    a, b = 2**40 + 2**32 - 1, -(2**33) - 7
    same(on_tiles(body, ints(a, b, dtype=np.int64)), wrapped([(a + 12345) * 3, a * b, b - a, -a, 2**50 - b], np.int64))


@nki.jit
def row_at(data, index):
    return to_hbm(nl.load(data.ap([[8, 1], [1, 8]], scalar_offset=nisa.scalar_load(nl.load(index)) - 1)))


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_a_scalar_as_an_offset(dtype):
    data = normal(4, 8)
    same(run(row_at, data, ints(3, dtype=dtype)), data[2:3])


def test_an_offset_past_32_bits_is_out_of_bounds_and_does_not_wrap():
    with pytest.raises(opentrn.ProgramError):
        row_at(normal(4, 8), ints(2**32 + 2, dtype=np.int64))


@pytest.mark.parametrize("target", ["trn1", "trn2"])
@pytest.mark.parametrize(("a", "b"), [(-1, 0), (0, 5), (3, 2)])
def test_nested_branches(a, b, target):
    def body(x, flags):
        first, second = scalars(flags)

        def step(op, operand):
            return lambda: nisa.tensor_scalar(x, x, op, operand)

        nl.if_else(first, lambda: nl.if_else(second > 1, step(nl.add, 10.0)), step(nl.multiply, 3.0))
        nl.if_else(False, step(nl.add, 1e6), step(nl.subtract, 1.0))
        return x

    x = normal(100, 30)
    close(on_tiles(body, x, ints(a, b), target=target), ((x + 10 * (b > 1)) if a else 3 * x) - 1)


@pytest.mark.parametrize("flag", [0, 1])
def test_sums_in_psum_are_right_on_both_ways_through_a_branch(flag):
    def body(a, b, flags):
        [taken] = scalars(flags)
        fresh, begun, shared = ps(16, 16), ps(16, 16), ps(16, 32)
        nisa.nc_matmul(begun, a, b)
        nisa.nc_matmul(shared[:, :16], a, a)

        def then():
            nisa.nc_matmul(fresh, a, a)
            nisa.nc_matmul(begun, b, b)
            nisa.nc_matmul(shared[:, 16:], b, b, accumulate=False)

        nl.if_else(taken, then, lambda: nisa.nc_matmul(fresh, b, b))
        for sums in (fresh, begun, shared[:, :16]):
            nisa.nc_matmul(sums, a, b)
        return fresh, begun, shared[:, :16]

    a, b = normal(8, 16), normal(8, 16)
    fresh, begun, shared = on_tiles(body, a, b, ints(flag))
    close(fresh, (a.T @ a if flag else b.T @ b) + a.T @ b)
    close(begun, 2 * a.T @ b + flag * b.T @ b)
    close(shared, a.T @ a + a.T @ b)


def test_a_tile_that_only_the_other_branch_writes_is_found():
    def body(flags):
        tile = sb(4, 4)
        nl.if_else(scalars(flags)[0], lambda: nisa.memset(tile, 1.0))
        return tile

    same(on_tiles(body, ints(1)), np.ones((4, 4)))
    with pytest.raises(opentrn.ProgramError):
        on_tiles(body, ints(0))


@pytest.mark.parametrize(("lower", "upper", "step"), [(-(2**31), 2**31 - 1, 2**30 + 1), (5, 2, 1), (0, 7, 3)])
def test_a_loop_takes_the_rounds_of_a_range_at_any_bounds(lower, upper, step):
    def body(bounds):
        totals = nl.zeros((1, 2), nl.int32)

        def count(index):
            rounds, total = scalars(totals)
            nisa.tensor_copy(totals, stored([rounds + 1, total + index]))

        nl.fori_loop(*scalars(bounds), count, step)
        nl.fori_loop(0, 3, count, unroll=True)
        return totals

    rounds = [*range(lower, upper, step), 0, 1, 2]
    same(on_tiles(body, ints(lower, upper)), wrapped([len(rounds), sum(rounds)], np.int32))


def test_a_while_loop_with_a_branch_counts_the_steps_of_collatz():
    def body(value):
        steps = nl.zeros((1, 1), nl.float32)

        def once(_):
            [n] = scalars(value)
            odd = nisa.scalar_alu(n, 2, nl.fmod)
            half = nisa.scalar_alu(n, 2, nl.divide)
            nl.if_else(odd, lambda: nisa.scalar_store(value, 3 * n + 1), lambda: nisa.scalar_store(value, half))
            nisa.tensor_scalar(steps, steps, nl.add, 1.0)
            return scalars(value)[0] != 1

        nl.while_loop(1, once)
        return steps

    same(on_tiles(body, ints(7)), [[16]])


@pytest.mark.parametrize(("stride", "rows"), [(10, 3), (0, 1), (7, 6)])
def test_transfers_with_run_time_strides_and_counts(stride, rows):
    @nki.jit
    def kernel(data, sizes):
        step, count = scalars(nl.load(sizes))
        strided, counted, result = sb(6, 5), nl.zeros((6, 5), nl.float32), nl.zeros((6, 5), nl.float32, nl.shared_hbm)
        nisa.dma_copy(strided, data.ap([[step, 6], [1, 5]], offset=2))
        nisa.dma_copy(counted.ap([[5, count], [1, 5]]), data.ap([[step, count], [1, 5]]))
        nisa.dma_copy(result.ap([[5, count], [1, 5]]), data.ap([[-step, count], [1, 5]], offset=60))
        return to_hbm(strided), to_hbm(counted), result

    data = normal(70)
    places = stride * np.arange(6)[:, None]
    is_reached = np.arange(6)[:, None] < rows
    strided, counted, backwards = run(kernel, data, ints(stride, rows))
    same(strided, data[2 + places + np.arange(5)])
    same(counted, data[places + np.arange(5)] * is_reached)
    same(backwards, data[60 - places + np.arange(5)] * is_reached)


@pytest.mark.parametrize(("stride", "count"), [(6, 4), (9, 2)])
def test_engines_with_run_time_strides_and_counts(stride, count):
    def body(x, weights, sizes):
        step, rounds = scalars(sizes)
        register = nisa.register_alloc()
        nisa.register_load(register, sizes[0:1, 0:1])
        strided = x.ap([[40, 8], [register, 4], [1, 3]])
        counted = x.ap([[40, 8], [step, rounds], [1, 3]])
        assert counted.size is None
        assert strided.size == 96
        doubled, scaled, exps = (nl.zeros((8, 12), nl.float32) for _ in range(3))
        nisa.tensor_tensor(doubled, strided, strided, nl.add)
        nisa.tensor_scalar(scaled.ap([[12, 8], [3, rounds], [1, 3]]), counted, nl.multiply, 3.0)
        nisa.activation(exps.ap([[12, 8], [1, rounds]]), nl.exp, x.ap([[40, 8], [step, rounds]]))
        product, some = ps(5, 12), nl.zeros((5, 12), nl.float32, nl.psum)
        nisa.nc_matmul(product, weights, strided)
        nisa.nc_matmul(some.ap([[12, 5], [3, rounds], [1, 3]]), weights, counted, accumulate=False)
        return doubled, scaled, exps, product, some

    x, weights = normal(8, 40), normal(8, 5)
    taken = x[:, (stride * np.arange(4)[:, None] + np.arange(3)).ravel()]
    is_reached = np.arange(12) < 3 * count
    doubled, scaled, exps, product, some = on_tiles(body, x, weights, ints(stride, count))
    same(doubled, 2 * taken)
    same(scaled, 3 * taken * is_reached)
    close(exps[:, :count], np.exp(taken[:, ::3][:, :count]), 1e-4)
    assert not exps[:, count:].any()
    close(product, weights.T @ taken)
    close(some, weights.T @ taken * is_reached)


def test_a_run_time_stride_that_leaves_its_tensor_stops_the_run():
    @nki.jit
    def kernel(data, sizes):
        tile = sb(4, 5)
        nisa.dma_copy(tile, data.ap([[scalars(nl.load(sizes))[0], 4], [1, 5]]))
        return to_hbm(tile)

    with pytest.raises(opentrn.ProgramError):
        kernel(normal(30), ints(9))


def scalar(dtype=nl.int32, **engine):
    return nisa.scalar_load(sb(1, 1, dtype=dtype), **engine)


def two_moved_products():
    sums = ps(8, 32)[:, nl.ds(scalar(), 8)]
    for _ in range(2):
        nisa.nc_matmul(sums, sb(), sb())


REFUSALS = {
    "not supported without `accumulate`": two_moved_products,
    "must have the same type": lambda: scalar() + scalar(nl.uint32),
    "can only add, subtract and multiply": lambda: scalar(nl.int64) < 3,
    "does not fit in a scalar of uint32": lambda: scalar(nl.uint32) + -1,
    "the divisor is 0": lambda: nisa.scalar_alu(scalar(), 0, nl.divide),
    "divides toward zero": lambda: scalar() // 2,
    "every engine branches": lambda: nl.if_else(scalar(engine=nisa.engine.vector), lambda: None),
    "bound to the vector engine": lambda: nisa.scalar_store(sb(1, 1, dtype=nl.int32), scalar(engine="vector") + 1),
    "scalar of int64, but must be int32": lambda: nl.fori_loop(0, scalar(nl.int64), lambda _: None),
    "the bounds must be known": lambda: nl.fori_loop(0, scalar(), lambda _: None, unroll=True),
    "cannot return a value": lambda: nl.if_else(scalar(), sb),
    "cannot compute with int64": lambda: nl.copy(sb(dtype=nl.int64)),
    "engines cannot compute with int64": lambda: nisa.dma_copy(sb(dtype=nl.int32), hbm(dtype=nl.int64)),
    "last dimension must be integers": lambda: nisa.dma_copy(sb(), hbm().ap([[8, 128], [scalar(), 8]])),
    "cannot have a run-time offset too": lambda: hbm().ap([[scalar(), 8]], scalar_offset=scalar()),
    "must be a tile": lambda: nisa.reciprocal(sb(), sb().ap([[8, 128], [scalar(), 8]])),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals(message):
    with pytest.raises(nisa.NkiValidationError, match=saying(message)):
        nki.jit(REFUSALS[message]).compile()


@pytest.mark.parametrize("use", [bool, int, float, range])
def test_a_scalar_has_no_value_in_python(use):
    with pytest.raises(TypeError, match="not known while the kernel is traced"):
        nki.jit(lambda: use(scalar())).compile()


SCOPES = {
    "fori_loop": lambda body, _: nl.fori_loop(0, 4, body),
    "while_loop": lambda body, count: nl.while_loop(count, body),
    "if_else": lambda body, count: nl.if_else(count, body),
}


@pytest.mark.parametrize("scope", SCOPES)
@pytest.mark.parametrize("name", ["tile", "total", "held[0]"])
def test_a_body_cannot_give_an_outer_variable_its_next_value(scope, name):
    def kernel(tile):
        [total] = scalars(tile)
        held = [nl.copy(tile)]

        def body(left=None):
            nonlocal tile, total
            if name == "tile":
                tile = tile + 1
            elif name == "total":
                total += 1
            else:
                held[0] = held[0] + 1
            return None if left is None else left - 1

        SCOPES[scope](body, scalars(tile)[0])
        return tile

    with pytest.raises(nisa.NkiValidationError, match=re.escape(f"every iteration would see the `{name}`")):
        on_tiles(kernel, ints(3))


@pytest.mark.parametrize("scope, rounds", [("fori_loop", 4), ("while_loop", 3), ("if_else", 1)])
def test_a_body_updates_outer_tiles_in_place(scope, rounds):
    def kernel(tile):
        held = [nl.copy(tile)]

        def body(left=None):
            nonlocal tile
            tile += 1
            held[0] += 2
            return None if left is None else left - 1

        SCOPES[scope](body, scalars(tile)[0])
        return tile, held[0]

    assert [each.item() for each in on_tiles(kernel, ints(3))] == [3 + rounds, 3 + 2 * rounds]
