"""Reductions, scans, searches, statistics and random numbers, against NumPy."""

import numpy as np
import pytest
from workbench import AWKWARD, BF16, Workbench, assert_bits, normal, random_bits


def in_order(ufunc, values, axis=-1):
    return ufunc.accumulate(values, axis).take([-1], axis)


@pytest.mark.parametrize(("rows", "columns"), AWKWARD)
def test_reductions_go_in_order(rows, columns):
    bench, a = Workbench("trn1"), normal(rows, columns)
    x, halves, down, total = bench.put(a), bench.put(a.astype(BF16)), bench.empty(1, columns), bench.empty(1, 1)
    summed, largest, summed_halves = (bench.empty(rows, 1) for _ in range(3))
    bench.do("dve", f"reduce op=add {summed:dst} {x:src} dims=x partitions={rows}")
    bench.do("dve", f"reduce op=max {largest:dst} {x:src} dims=xyzw negate=1 partitions={rows}")
    bench.do("dve", f"reduce_add_bf16 op=add {summed_halves:dst} {halves:src} dims=x partitions={rows}")
    bench.do("pool", f"lane_reduce op=add {down:dst} {x:src} axis=partitions partitions={rows}")
    bench.do("pool", f"lane_reduce op=max {total:dst} {x:src} axis=all partitions={rows}")
    bench.run()
    assert_bits(summed.value, in_order(np.add, a))
    assert_bits(largest.value, -a.max(1, keepdims=True))
    assert_bits(summed_halves.value, in_order(np.add, halves.value.astype(np.float32)))
    assert_bits(down.value, in_order(np.add, a, 0))
    assert_bits(total.value, a.max(keepdims=True))


def test_pooling_and_reducing_inner_loops():
    bench, a, bits = Workbench(), normal(5, 48), random_bits(np.uint32, 5, 48)
    windows, words = bench.put(a).walk("2,2:8,4:2,3:16"), bench.put(bits)
    largest, mean, parity, lanes = (bench.empty(5, 12, t) for t in (np.float32, np.float32, np.uint32, np.uint32))
    bench.do("dve", f"pool function=max {largest:dst} {windows:src} dims=xy partitions=5")
    bench.do("dve", f"pool function=average {mean:dst} {windows:src} dims=xy scale=0.25 partitions=5")
    bench.do("dve", f"reduce_bits op=xor {parity:dst} {words.walk('4,12:4'):src} dims=x partitions=5")
    bench.do("pool", f"lane_reduce_bits op=or {lanes:dst} {words.walk('12'):src} axis=partitions partitions=5")
    bench.run()
    grouped = a.reshape(5, 3, 2, 4, 2).transpose(0, 1, 3, 2, 4).reshape(5, 12, 4)
    assert_bits(largest.value, grouped.max(2))
    assert_bits(mean.value, in_order(np.add, grouped)[..., 0] / 4)
    assert_bits(parity.value, np.bitwise_xor.reduce(bits.reshape(5, 12, 4), 2))
    assert_bits(lanes.value[0], np.bitwise_or.reduce(bits[:, :12]))


@pytest.mark.parametrize("columns", [16, 127, 4097])
def test_two_rounds_of_eight_find_the_top_sixteen_with_ties(columns):
    bench, a = Workbench("trn1"), np.round(normal(127, columns) * 4) + 100
    x, top, places, rows = bench.put(a), bench.empty(127, 16), bench.empty(127, 16, np.uint32), "partitions=127"
    for last in (7, 15):
        eight = top.walk("8:-1", last)
        bench.do("dve", f"max8 {eight:dst} {x:src} {rows}")
        bench.do("dve", f"load_match_values src={eight} dtype=f32 {rows}")
        bench.do("dve", f"find_index8 {places.walk('8:-1', last):dst} {x:src} {rows}")
        bench.do("dve", f"match_replace8 {x:dst} {x:src} value=-inf {rows}")
    bench.run()
    order = np.argsort(-a, 1, kind="stable")[:, :16]
    assert_bits(top.value, np.take_along_axis(a, order, 1))
    assert_bits(places.value, order.astype(np.uint32))
    np.put_along_axis(a, order, -np.inf, 1)
    assert_bits(x.value, a)


@pytest.mark.parametrize(("rows", "columns"), AWKWARD[1:])
def test_batch_norm_statistics(rows, columns):
    bench, a = Workbench(), normal(rows, columns) + 1000
    x, parts, moments = bench.put(a), bench.empty(rows, 12), bench.empty(rows, 2)
    for n, piece in enumerate([x.walk("5"), x.walk(str(columns - 5), 5)]):
        bench.do("dve", f"batch_norm_stats2 {parts.walk('6', 6 * n):dst} {piece:src} partitions={rows}")
    bench.do("dve", f"batch_norm_aggregate {moments:dst} {parts:src} partitions={rows}")
    bench.run()
    np.testing.assert_allclose(moments.value[:, 0], a.mean(1, np.float64), rtol=1e-5)
    np.testing.assert_allclose(moments.value[:, 1], a.var(1, np.float64), rtol=1e-3)


def test_batch_norm_backward_is_the_gradient_that_jax_derives():
    import jax

    bench, a, upstream = Workbench("trn1"), normal(5, 129), normal(5, 129, seed=1)
    x, dy, mean = bench.put(a), bench.put(upstream), bench.put(a.mean(1, keepdims=True))
    inverse = 1 / a.std(1, keepdims=True)
    factor, dx, rows = bench.put(inverse), bench.empty(5, 129), "partitions=5"
    coefficients = bench.put(np.repeat(inverse / 129, 4, 1))
    scalars = f"scalar0={mean.address} scalar1={factor.address} scalar_type=f32"
    bench.do("dve", f"batch_norm_sums {coefficients.walk('3', 1):dst} {x:src0} {dy:src1} {scalars} {rows}")
    bench.do("dve", f"batch_norm_load src={coefficients.walk('3')} dtype=f32 mean={mean.address} count=129.0 {rows}")
    bench.do("dve", f"batch_norm_backward {dx:dst} {x:src0} {dy:src1} {rows}")
    bench.run()

    def normalise(x, gain):
        return gain * (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True)

    expected, of_gain = jax.vjp(normalise, a, np.ones((5, 1), np.float32))[1](upstream)
    np.testing.assert_allclose(dx.value, expected, atol=1e-5)
    np.testing.assert_allclose(coefficients.value[:, 3:], of_gain, atol=1e-4)


@pytest.mark.parametrize(("rows", "columns"), AWKWARD)
def test_scans_and_the_accumulator(rows, columns):
    bench, a, b, c = Workbench(), np.tanh(normal(rows, columns)), normal(rows, columns, seed=1), normal(rows, 1, seed=2)
    x, y, first, tail = bench.put(a), bench.put(b), bench.put(c), f"partitions={rows}"
    scanned, running, doubled, total = *(bench.empty(rows, columns) for _ in range(3)), bench.empty(rows, 1)
    ops = f"op0=multiply op1=add scalar={first.address} scalar_type=f32"
    bench.do("dve", f"scan {scanned:dst} {x:src0} {y:src1} {ops} {tail}")
    ops = "op0=multiply scalar0=2.0 op1=add"
    bench.do("dve", f"tensor_scalar_cumulative {running:dst} {x:src} {ops} accumulate=zero_add {tail}")
    bench.do("dve", f"tensor_scalar_reduce {doubled:dst} {y:src} {ops} accumulate=add {tail}")
    bench.do("dve", f"read_vector_accumulator dst={total} dtype=f32 {tail}")
    bench.run()
    expected, carried = np.empty_like(a), c[:, 0]
    for n in range(columns):
        expected[:, n] = carried = a[:, n] * carried + b[:, n]
    assert_bits(scanned.value, expected)
    assert_bits(running.value, np.cumsum(2 * a, 1))
    assert_bits(doubled.value, 2 * b)
    assert_bits(total.value, in_order(np.add, 2 * np.hstack([a, b])))


def test_selections_that_keep_a_maximum():
    bench, a, mask = Workbench(), normal(127, 129), random_bits(np.uint8, 127, 129) & 1
    low = np.arange(127, dtype=np.float32)[:, None]
    x, predicate, bound = bench.put(a), bench.put(mask), bench.put(low)
    masked, banded, largest = bench.empty(127, 129), bench.empty(127, 129), bench.empty(127, 2)
    fold, rows = "accumulate=zero_add", "partitions=127"
    bench.do("dve", f"select_reduce {masked:dst} {predicate:src0} {x:src1} scalar=-9.0 op1=max {fold} {rows}")
    bench.do("dve", f"read_vector_accumulator dst={largest.walk('1')} dtype=f32 {rows}")
    tests = f"base=3.0 test0=ge bound0={bound.address} test1=lt bound1=100.0 fill=-9.0"
    bench.do("dve", f"range_select {banded:dst} {x:src} {tests} reduce_op=max {fold} {rows}")
    bench.do("dve", f"read_vector_accumulator dst={largest.walk('1', 1)} dtype=f32 {rows}")
    bench.run()
    index = 3 + np.arange(129)
    expected = [np.where(mask, a, -9), np.where((index >= low) & (index < 100), a, -9)]
    assert_bits(np.stack([masked.value, banded.value]), np.stack(expected))
    assert_bits(largest.value, np.max(expected, 2).T)


def test_nonzero():
    bench, a = Workbench(), np.maximum(normal(17, 129), 0)
    x, y = bench.put(a), bench.empty(17, 130, np.int32)
    bench.do("pool", f"nonzero {y:dst} {x:src} index_offset=0xa padding=0xffffffff partitions=17")
    bench.run()
    for row in (0, 16):
        found = np.flatnonzero(a[row])
        assert y.value[row].tolist() == [*(found + 10), *[-1] * (129 - len(found)), len(found)]


def test_random_numbers_are_even_and_follow_the_state():
    bench, rows = Workbench(), "partitions=128"
    state, (first, second, again) = bench.empty(128, 24, np.uint32), (bench.empty(128, 999, np.uint32) for _ in "abc")
    ones, kept = bench.put(np.ones((128, 999), np.float32)), bench.empty(128, 999)
    bench.do("dve", "set_seed source=immediate seed=0x7")
    bench.do("dve", f"rng dst={first} dtype=u32 {rows}")
    bench.do("dve", f"random_get_state dst={state} dtype=u32 algorithm=xorwow {rows}")
    bench.do("dve", f"rng dst={second} dtype=u32 {rows}")
    bench.do("dve", f"random_set_state src={state} dtype=u32 algorithm=xorwow {rows}")
    bench.do("dve", f"rng dst={again} dtype=u32 {rows}")
    bench.do("dve", f"dropout {kept:dst} {ones:src} threshold=0.25 threshold_type=f32 {rows}")
    bench.run()
    assert_bits(again.value, second.value)
    drawn = np.hstack([first.value, second.value])
    assert len(np.unique(drawn)) > 0.999 * drawn.size
    assert abs(np.unpackbits(drawn.view(np.uint8)).reshape(-1, 32).mean(0) - 0.5).max() < 0.005
    assert set(kept.value.ravel()) == {0, 1} and abs(kept.value.mean() - 0.75) < 0.005
