"""Element-wise instructions and moves, against NumPy."""

import numpy as np
import pytest
from workbench import AWKWARD, BF16, Workbench, assert_bits, normal, psum, random_bits

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

EXTREMES = np.array([0, 1, -1, 2.5, 1e-45, -1e-38, 3.4e38, -3.4e38, np.inf, -np.inf, np.nan], np.float32)
FLOAT_OPS = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": np.divide,
    "max": np.maximum,
    "min": np.minimum,
    "mod": np.fmod,
    "eq": np.equal,
    "ne": np.not_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "lt": np.less,
    "le": np.less_equal,
    "logical_and": np.logical_and,
    "logical_or": np.logical_or,
    "logical_xor": np.logical_xor,
    "abs_diff": lambda a, b: abs(a - b),
    "abs_max": lambda a, b: np.maximum(abs(a), abs(b)),
    "abs_min": lambda a, b: np.minimum(abs(a), abs(b)),
}
BIT_OPS = {
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "shift_left": np.left_shift,
    "shift_right": lambda a, b: (a.view(np.uint32) >> b.view(np.uint32)).view(np.int32),
    "arith_shift_right": np.right_shift,
}
INTEGER_OPS = {
    "add_int": np.add,
    "subtract_int": np.subtract,
    "multiply_int": np.multiply,
    "mod_int": np.fmod,
    "max_int": np.maximum,
    "lt_int": np.less,
    "lt_uint": lambda a, b: a.view(np.uint32) < b.view(np.uint32),
    "min_uint": lambda a, b: np.minimum(a.view(np.uint32), b.view(np.uint32)),
}


def check_each(target, engine, mnemonic, ops, a, b):
    bench = Workbench(target)
    x, y = bench.put(a), bench.put(b)
    results = {op: bench.empty(*a.shape, a.dtype) for op in ops}
    for op, z in results.items():
        bench.do(engine, f"{mnemonic} op={op} {z:dst} {x:src0} {y:src1} partitions={len(a)}")
    bench.run()
    for op, z in results.items():
        assert_bits(z.value, ops[op](a, b).astype(a.dtype))


def test_every_float_operation_on_every_pair_of_extremes():
    check_each("trn3", "dve", "tensor_tensor", FLOAT_OPS, *np.meshgrid(EXTREMES, EXTREMES))


def test_bit_operations():
    counts = (random_bits(np.uint32, 5, 129, seed=1) % 32).astype(np.int32)
    check_each("trn1", "dve", "tensor_tensor_bits", BIT_OPS, random_bits(np.int32, 5, 129), counts)


def test_integer_operations_are_exact_in_32_bits():
    a, b = random_bits(np.int32, 2, 127, 5)
    check_each("trn2", "pool", "tensor_tensor", INTEGER_OPS, a, b)


@pytest.mark.parametrize("shape", AWKWARD)
@pytest.mark.parametrize("target", ["trn1", "trn2", "trn3"])
def test_two_operations_round_once(target, shape):
    bench, rows = Workbench(target), f"partitions={shape[0]}"
    a, b, c = normal(*shape, dtype=BF16), normal(*shape, seed=1, dtype=np.float16), normal(shape[0], 1, seed=2)
    x, y, column = bench.put(a), bench.put(b), bench.put(c)
    first, second, third = bench.empty(*shape, BF16), bench.empty(*shape, np.float16), bench.empty(*shape)
    ops = f"op0=multiply scalar0={column.address} op1=subtract scalar1=0.3 reverse=second"
    bench.do("act", f"tensor_scalar {first:dst} {x:src} {ops} {rows}")
    ops = f"op0=subtract scalar={column.address} scalar_type=f32 op1=divide reverse=first"
    bench.do("dve", f"scalar_tensor_tensor {second:dst} {x:src0} {y:src1} {ops} {rows}")
    bench.do("dve", f"reciprocal {third:dst} {y:src} {rows}")
    bench.run()
    a, b = a.astype(np.float32), b.astype(np.float32)
    assert_bits(first.value, (np.float32(0.3) - a * c).astype(BF16))
    assert_bits(second.value, ((c - a) / b).astype(np.float16))
    assert_bits(third.value, 1 / b)


def test_the_scalars_of_bit_instructions_are_integers():
    bench, a = Workbench("trn1"), random_bits(np.uint32, 5, 5)
    x, y = bench.put(a), bench.empty(5, 5, np.uint32)
    bench.do("dve", f"tensor_scalar_bits {y:dst} {x:src} op0=shift_right scalar0=0x3 op1=xor scalar1=0xf0 partitions=5")
    bench.run()
    assert_bits(y.value, a >> 3 ^ 0xF0)


def test_address_arithmetic_has_64_bits():
    bench, a = Workbench("trn1"), random_bits(np.int32, 127, 5)
    x, y = bench.put(a), bench.empty(127, 5, np.int64)
    ops = f"op0=multiply scalar0=4096 scalar0_type=i32 op1=add scalar1={1 << 40} scalar1_type=i64"
    bench.do("pool", f"address_arithmetic {y:dst} {x:src} {ops} partitions=127")
    bench.run()
    assert_bits(y.value, a.astype(np.int64) * 4096 + (1 << 40))


@pytest.mark.parametrize("seed", range(12))
def test_a_copy_walks_random_patterns(seed):
    rng = np.random.default_rng(seed)
    dtype = [np.uint8, np.uint16, np.uint32][seed % 3]
    bench, source = Workbench(), random_bits(dtype, 64, 1200, seed=seed)
    x, cases = bench.put(source), []
    for _ in range(10):
        counts, steps, spread = rng.integers(1, 7, 4), rng.integers(-24, 25, 4), int(rng.integers(1, 4))
        steps[0] = rng.choice([steps[0], 1])
        positions = 600 + (np.indices(counts[::-1]).T @ steps[::-1]).T.ravel()
        y = bench.put(np.zeros((64, len(positions) * spread), dtype))
        src = x.walk(",".join(f"{count}:{step}" for count, step in zip(counts, steps, strict=True)), 600, 32)
        bench.do("dve", f"copy {y.walk(f'{len(positions)}:{spread}'):dst} {src:src} partitions=27")
        expected = np.zeros_like(y.value)
        expected[:27, ::spread] = source[32:59, positions]
        cases.append((y, expected))
    bench.run()
    for y, expected in cases:
        assert_bits(y.value, expected)


def test_a_copy_reads_everything_before_it_writes():
    bench, a = Workbench(), normal(128, 4097)
    x = bench.put(a)
    bench.do("act", f"copy {x:dst} {x.walk('4097:-1', 4096):src} partitions=128")
    bench.run()
    assert_bits(x.value, a[:, ::-1])


def test_psum_holds_untyped_bytes():
    bench, a = Workbench(), normal(5, 6, dtype=np.float16)
    x, y = bench.put(a), bench.empty(5, 3, np.int32)
    bench.do("dve", f"copy {psum(6, np.float16):dst} {x:src} partitions=5")
    bench.do("act", f"copy {y:dst} {psum(3, np.int32):src} partitions=5")
    bench.run()
    assert_bits(y.value, a.view(np.int32))


def test_fills_and_selections():
    bench, a, old, mask = Workbench(), normal(127, 5), normal(127, 5, seed=1), random_bits(np.uint8, 127, 5) & 2
    x, predicate, rows = bench.put(a), bench.put(mask), "partitions=127"
    copied, filled, refilled, cast = (bench.put(old.astype(t)) for t in (np.float32, np.float32, np.float32, BF16))
    halves = bench.empty(127, 5, np.uint16)
    bench.do("pool", f"memset dst={halves} dtype=u16 value=0x12345678 count=5 {rows}")
    bench.do("dve", f"copy_predicated {copied:dst} {predicate:src0} {x:src1} {rows}")
    bench.do("dve", f"cast_predicated {cast:dst} {predicate:src0} {x:src1} {rows}")
    for dst, reverse in ((filled, 0), (refilled, 1)):
        fill = f"value=-7.0 value_type=f32 reverse={reverse}"
        bench.do("dve", f"fill_predicated {dst:dst} {predicate:predicate} {fill} {rows}")
    bench.run()
    assert (halves.value == 0x5678).all()
    assert_bits(copied.value, np.where(mask, a, old))
    assert_bits(cast.value, np.where(mask, a, old).astype(BF16))
    assert_bits(filled.value, np.where(mask, -7, old))
    assert_bits(refilled.value, np.where(mask, old, -7))


@pytest.mark.parametrize("test", ["gt", "ge", "eq", "ne"])
def test_iota_and_affine_select(test):
    bench, a = Workbench(), normal(127, 15)
    x, counted, selected = bench.put(a), bench.empty(127, 15, np.int32), bench.empty(127, 15)
    ramp = "base=-9 ramp=[5:-3,3:40] partition_step=-1 partitions=127"
    bench.do("pool", f"iota dst={counted} dtype=i32 {ramp}")
    bench.do("pool", "move dst=[r4] values=[-inf] count=1 dtype=f32 source=immediate")
    bench.do("pool", f"affine_select {selected:dst} {x:src} {ramp} test={test} fill=r4")
    bench.run()
    row, outer, inner = np.indices((127, 3, 5))
    affine = (-9 - row + 40 * outer - 3 * inner).reshape(127, 15).astype(np.int32)
    assert_bits(counted.value, affine)
    assert_bits(selected.value, np.where(FLOAT_OPS[test](affine, 0), a, -np.inf))


def test_shuffle_and_transpose_work_in_groups_of_32_partitions():
    bench, a = Workbench("trn1"), random_bits(np.uint16, 96, 64)
    x, shuffled, transposed = bench.put(a), bench.put(~a), bench.empty(96, 50, np.uint16)
    selectors = np.random.default_rng(0).integers(0, 32, 32)
    bench.do("dve", f"load_selectors bytes=[255,{','.join(map(str, selectors[1:]))}]")
    bench.do("dve", f"shuffle {shuffled:dst} {x:src} partitions=96")
    bench.do("dve", f"transpose {transposed:dst} {x:src} partitions=96")
    bench.run()
    expected = a.reshape(3, 32, 64)[:, selectors].reshape(96, 64)
    expected[::32] = ~a[::32]
    assert_bits(shuffled.value, expected)
    assert_bits(transposed.value, a.reshape(3, 32, 2, 32).transpose(0, 3, 2, 1).reshape(96, 64)[:, :50])


def test_a_gather_from_a_table_in_two_pieces():
    bench, table = Workbench("trn1"), normal(32, 256)
    positions = random_bits(np.uint32, 32, 129) % 300
    values, indices, y = bench.put(table), bench.put(positions), bench.empty(32, 129)
    for first, miss in ((0, "on_miss=write_immediate value=-1.0"), (128, "on_miss=skip")):
        piece = f"src={values.walk('128', first)} dtype=f32 first_index={first} mask=127"
        bench.do("pool", f"load_gather_table {piece} partitions=32")
        bench.do("pool", f"gather {y:dst} indices={indices} index_type=u32 {miss} partitions=32")
    bench.run()
    assert_bits(y.value, np.where(positions < 256, np.take_along_axis(table, positions % 256, 1), -1))


def test_a_local_gather_shares_indices_among_16_partitions():
    bench, table, positions = Workbench(), normal(32, 100), random_bits(np.uint16, 32, 3) % 100
    values, indices, y = bench.put(table), bench.put(positions), bench.empty(32, 48)
    operands = f"src={values.address} src_type=f32 src_size=100 indices={indices.address}"
    bench.do("pool", f"indirect_copy {y:dst} {operands} count=48 src_run=1 partitions=32")
    bench.run()
    for rows in (slice(0, 16), slice(16, 32)):
        assert_bits(y.value[rows], table[rows][:, positions[rows].T.ravel()])
