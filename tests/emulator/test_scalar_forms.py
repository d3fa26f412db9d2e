"""Running totals, transposed sources, the other forms of `tensor_scalar`, and indirect operands, against NumPy."""

import numpy as np
import pytest
from workbench import BF16, Workbench, assert_bits, indirect, normal, psum, random_bits


def blocks_transposed(a):
    rows, columns = a.shape
    return a.reshape(rows // 32, 32, columns // 32, 32).transpose(0, 3, 2, 1).reshape(a.shape)


@pytest.mark.parametrize(("op", "function"), [("add", np.add), ("subtract", np.subtract), ("max", np.maximum)])
@pytest.mark.parametrize(("rows", "groups", "length"), [(1, 1, 1), (5, 3, 43), (128, 1, 1025)])
def test_running_totals(op, function, rows, groups, length):
    bench, a = Workbench(), normal(rows, groups * length)
    x, y = bench.put(a).walk(f"{length},{groups}:{length}"), bench.empty(*a.shape)
    bench.do("dve", f"cumulative op={op} dims=x {y:dst} {x:src} partitions={rows}")
    bench.run()
    assert_bits(y.value, function.accumulate(a.reshape(rows, groups, length), 2).reshape(a.shape))


def test_running_totals_of_integers_and_bits():
    bench, a = Workbench(), random_bits(np.int32, 7, 60)
    x, sums, parity = bench.put(a).walk("5,4:5,3:20"), bench.empty(7, 60, np.int32), bench.empty(7, 60, np.int32)
    bench.do("pool", f"cumulative op=add_int dims=xy {sums:dst} {x:src} partitions=7")
    bench.do("dve", f"cumulative_bits op=xor dims=xyz {parity:dst} {x:src} partitions=7")
    bench.run()
    assert_bits(sums.value, np.cumsum(a.reshape(7, 3, 20), 2, np.int32).reshape(a.shape))
    assert_bits(parity.value, np.bitwise_xor.accumulate(a, 1))


@pytest.mark.parametrize(("rows", "columns"), [(32, 32), (96, 160)])
def test_instructions_that_transpose_their_source(rows, columns):
    bench, a, bits = Workbench(), normal(rows, columns, dtype=BF16), random_bits(np.uint16, rows, columns)
    x, words, column = bench.put(a), bench.put(bits), bench.put(normal(rows, 1, seed=1))
    largest, parity = bench.empty(rows, columns // 32), bench.empty(rows, 1, np.uint16)
    shifted, moments = bench.empty(rows, columns), bench.empty(rows, 6)
    by_block = x.walk(f"32,{columns // 32}:32")
    bench.do("dve", f"transpose_reduce op=max dims=x {largest:dst} {by_block:src} partitions={rows}")
    bench.do("dve", f"transpose_reduce_bits op=xor dims=x {parity:dst} {words:src} partitions={rows}")
    bench.do("dve", f"transpose_tensor_scalar {shifted:dst} {x:src} op0=add scalar0={column.address} partitions={rows}")
    bench.do("dve", f"transpose_batch_norm_stats2 {moments:dst} {x:src} partitions={rows}")
    bench.run()
    turned = blocks_transposed(a).astype(np.float32)
    assert_bits(largest.value, turned.reshape(rows, -1, 32).max(2))
    assert_bits(parity.value, np.bitwise_xor.reduce(blocks_transposed(bits), 1, keepdims=True))
    assert_bits(shifted.value, turned + column.value)
    halves = [turned[:, first::2].astype(float) for first in (0, 1)]
    expected = [[np.full(rows, columns / 2), half.mean(1), half.var(1) * columns / 2] for half in halves]
    np.testing.assert_allclose(moments.value, np.reshape(expected, (6, rows)).T, rtol=1e-5, atol=1e-6)


def test_scalars_whose_addresses_are_plain_numbers():
    bench, a, bits = Workbench(), normal(5, 127), random_bits(np.uint32, 5, 127)
    x, scales, biases = bench.put(a), bench.put(normal(5, 1, seed=1)), bench.put(normal(5, 1, seed=2))
    words, masks = bench.put(bits), bench.put(random_bits(np.uint32, 5, 1, seed=1))
    y, masked = bench.empty(5, 127), bench.empty(5, 127, np.uint32)
    scalars = f"op0=multiply scalar0={scales.offset:#x} op1=subtract scalar1={biases.offset:#x} reverse=second"
    bench.do("dve", f"tensor_scalar_pointer {y:dst} {x:src} {scalars} partitions=5")
    bench.do(
        "dve", f"tensor_scalar_pointer_bits {masked:dst} {words:src} op0=and scalar0={masks.offset:#x} partitions=5"
    )
    bench.run()
    assert_bits(y.value, biases.value - a * scales.value)
    assert_bits(masked.value, bits & masks.value)


@pytest.mark.parametrize("rounds", [1, 3, 8])
def test_a_loaded_scalar_for_each_round(rounds):
    bench, a, bits = Workbench(), normal(33, rounds * 6), random_bits(np.uint16, 33, rounds * 6)
    pattern = f"3,2:3,1,{rounds}:6"
    x, words = bench.put(a).walk(pattern), bench.put(bits).walk(pattern)
    scalars, masks = (
        bench.put(normal(33, rounds, seed=1, dtype=BF16)),
        bench.put(random_bits(np.uint16, 33, rounds, seed=1)),
    )
    y, masked = bench.empty(*a.shape), bench.empty(*a.shape, np.uint16)
    bench.do("dve", f"load_scalars src={scalars} dtype=bf16 partitions=33")
    bench.do("dve", f"tensor_scalars op=subtract reverse=both dims=xyz {y:dst} {x:src} partitions=33")
    bench.do("dve", f"load_scalars_bits src={masks} dtype=u16 partitions=33")
    bench.do("dve", f"tensor_scalars_bits op=xor dims=xyz {masked:dst} {words:src} partitions=33")
    bench.run()
    assert_bits(y.value, scalars.value.astype(np.float32).repeat(6, 1) - a)
    assert_bits(masked.value, bits ^ masks.value.repeat(6, 1))


@pytest.mark.parametrize("target", ["trn1", "trn2"])
def test_only_trn1_takes_a_pair_of_scalars_for_each_round(target):
    bench, a = Workbench(target), normal(9, 20)
    x, pairs, y = bench.put(a).walk("5,1,1,4:5"), bench.put(normal(9, 8, seed=1)), bench.empty(9, 20)
    bench.do("dve", f"load_scalars src={pairs} dtype=f32 partitions=9")
    bench.do("dve", f"tensor_scalar_pairs op=add dims=xyz {y:dst} {x:src} partitions=9")
    if target == "trn2":
        assert "trn2 has no `tensor_scalar_pairs`" in bench.run(1)
        return
    bench.run()
    assert_bits(y.value, (a + pairs.value[:, ::2].repeat(5, 1)) * pairs.value[:, 1::2].repeat(5, 1))


@pytest.mark.parametrize("reverse", [0, 1])
def test_a_predicate_chooses_a_partitions_source_or_a_scalar(reverse):
    bench, a = Workbench(), random_bits(np.float16, 37, 129)
    x, predicates = bench.put(a), bench.put(random_bits(np.int16, 37, 1) % 3 * 256)
    others = bench.put(normal(37, 1, dtype=np.float16))
    chosen, always = bench.empty(37, 129, np.float16), bench.empty(37, 129, np.float16)
    common = f"src={x} dtype=f16 predicate_type=i16 reverse={reverse} partitions=37"
    bench.do("dve", f"scalar_select dst={chosen} other={others.address} predicate={predicates.address} {common}")
    bench.do("dve", f"scalar_select dst={always} other=0xbc00 predicate=0x1 {common}")
    bench.run()
    assert_bits(chosen.value, np.where((predicates.value != 0) != reverse, a, others.value))
    assert_bits(always.value, np.full_like(a, -1) if reverse else a)


def test_a_range_whose_base_differs_between_partitions():
    bench, a = Workbench(), normal(40, 70)
    x, bases = bench.put(a), bench.put(np.arange(40, dtype=np.float32)[:, None] - 9)
    y, largest = bench.empty(40, 70), bench.empty(40, 1)
    tests = f"base={bases.address} test0=ge bound0=5.0 test1=lt bound1=50.0 fill=-9.0"
    bench.do("dve", f"range_select {y:dst} {x:src} {tests} accumulate=zero_add reduce_op=max partitions=40")
    bench.do("dve", f"read_vector_accumulator dst={largest} dtype=f32 partitions=40")
    bench.run()
    positions = bases.value + np.arange(70)
    assert_bits(y.value, np.where((positions >= 5) & (positions < 50), a, -9))
    assert_bits(largest.value, y.value.max(1, keepdims=True))


def test_gradient_sums_with_a_scalar_in_the_instruction():
    bench, a, b = Workbench(), normal(6, 50), normal(6, 50, seed=1)
    x, dy, means, sums = bench.put(a), bench.put(b), bench.put(normal(6, 1, seed=2)), bench.empty(6, 3)
    scalars = f"scalar0={means.address} scalar1=0.5 scalar_type=f32"
    bench.do("dve", f"batch_norm_sums2 {sums:dst} {x:src0} {dy:src1} {scalars} partitions=6")
    bench.run()
    terms = ((a.astype(float) - means.value) * b * 0.5).sum(1)
    np.testing.assert_allclose(sums.value, np.stack([b.sum(1), terms * 0.5, terms], 1), rtol=1e-5, atol=1e-5)


def test_uniform_numbers_in_each_partitions_range():
    bench, lows = Workbench("trn3"), np.arange(64, dtype=np.float32)[:, None]
    low, first, second = bench.put(lows), bench.empty(64, 4000), bench.empty(64, 4000)
    for y in (first, second):
        limits = f"min={low.address} max=100.0"
        bench.do("dve", f"random_range dst={y} dtype=f32 algorithm=xorwow output=uniform {limits} partitions=64")
    bench.run()
    fractions = (np.stack([first.value, second.value]) - lows) / (100 - lows)
    assert 0 <= fractions.min() and fractions.max() <= 1
    # Kolmogorov and Smirnov's distance, which 4,000 uniform draws pass once in 10^5 times.
    assert np.abs(np.sort(fractions, 2) - np.linspace(0, 1, 4000)).max() < 0.04
    assert np.abs(np.corrcoef(fractions.reshape(128, -1)) - np.eye(128)).max() < 0.09


@pytest.mark.parametrize(("rows", "count"), [(16, 1), (48, 37), (128, 64)])
def test_indirect_sources_and_destinations(rows, count):
    bench, a, rng = Workbench("trn3"), normal(rows, 200), np.random.default_rng(0)
    lists = np.stack([rng.permutation(200)[:64] for _ in range(rows // 16)])
    indices = bench.put(lists.reshape(-1, 4, 16).transpose(0, 2, 1).reshape(rows, 4).astype(np.uint16))
    x, gathered, from_psum = bench.put(a), bench.empty(rows, count, BF16), bench.empty(rows, count)
    scattered, sums = bench.put(np.zeros_like(a)), bench.empty(rows, 1)
    common = f"src_type=f32 partitions={rows}"
    bench.do("dve", f"cast {gathered:dst} src={indirect(indices, x.offset, count, 4)} {common}")
    bench.do("dve", f"reduce op=max dims=x {sums:dst} src={indirect(indices, x.offset, count, 4)} {common}")
    bench.do("dve", f"copy {psum(200):dst} src={x} {common}")
    bench.do("act", f"copy {from_psum:dst} src={indirect(indices, 0x2000000, count, 4)} {common}")
    sides = (
        f"dst={indirect(indices, scattered.offset, count, 3)} dst_type=f32 src={indirect(indices, x.offset, count, 3)}"
    )
    bench.do("dve", f"tensor_scalar {sides} op0=multiply scalar0=2.0 {common}")
    bench.run()
    places = lists[:, :count].repeat(16, 0)
    taken, doubled = np.take_along_axis(a, places, 1), np.zeros_like(a)
    np.put_along_axis(doubled, places, 2 * taken, 1)
    assert_bits(gathered.value, taken.astype(BF16))
    assert_bits(sums.value, taken.max(1, keepdims=True))
    assert_bits(from_psum.value, taken)
    assert_bits(scattered.value, doubled)


@pytest.mark.parametrize(
    ("target", "words"), [("trn3", "index 0 of partitions 0..16 is 65535"), ("trn2", "needs trn3")]
)
def test_an_indirect_operand_that_cannot_be(target, words):
    bench = Workbench(target)
    indices, y = bench.put(np.full((16, 1), 65535, np.uint16)), bench.empty(16, 4)
    bench.do("dve", f"copy {y:dst} src={indirect(indices, y.offset, 4, 4)} src_type=f32 partitions=16")
    assert words in bench.run(1)
