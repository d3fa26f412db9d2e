"""Matmuls, held bit for bit to the order of summation that was measured on Trainium3."""

import ml_dtypes
import numpy as np
import pytest
from workbench import (
    BF16,
    Workbench,
    assert_bits,
    double_row_order,
    indirect,
    measured_order,
    normal,
    psum,
    random_bits,
)

WHOLE_ARRAY = "row_groups=15 column_groups=15"


def load(bench, weights, flags="", groups=WHOLE_ARRAY):
    rows, columns = weights.value.shape
    src = weights.walk(f"{columns}:-1", columns - 1)
    bench.do("pe", f"load_weights src={src} dtype={src.type} rows={rows} columns={columns} {groups} {flags}")


def multiply(bench, dst, moving, columns, flags="", groups=WHOLE_ARRAY):
    shape = f"rows={len(moving.value)} columns={columns}"
    bench.do("pe", f"matmul dst={dst} src={moving} dtype={moving.type} {shape} {groups} {flags}")


def result(bench, sums, rows):
    out = bench.empty(rows, sums.value.shape[1], sums.value.dtype)
    bench.do("dve", f"copy {out:dst} {sums:src} partitions={rows}")
    return out


@pytest.mark.parametrize(
    ("target", "dtype"), [("trn1", BF16), ("trn2", np.float16), ("trn3", np.float32), ("trn3", ml_dtypes.float8_e4m3fn)]
)
@pytest.mark.parametrize("size", [(1, 1, 1), (5, 127, 129), (33, 5, 512), (65, 8, 17), (97, 13, 31), (128, 128, 511)])
def test_the_order_of_summation(target, dtype, size):
    (depth, columns, width), bench = size, Workbench(target)
    pairs = [(normal(depth, columns, seed=n), normal(depth, width, seed=n + 2)) for n in range(2)]
    pairs = [(bench.put((w**3).astype(dtype)), bench.put((x**3).astype(dtype))) for w, x in pairs]
    for (weights, moving), flags in zip(pairs, ["begin=1", "end=1"], strict=True):
        load(bench, weights)
        multiply(bench, psum(width), moving, columns, flags)
    out = result(bench, psum(width), columns)
    bench.run()
    assert_bits(out.value, sum(measured_order(weights.value, moving.value) for weights, moving in pairs))


def test_subnormals_infinities_and_nan_go_through():
    bench, moving = Workbench("trn3"), np.array([[1e-40, np.inf, np.nan, 3e38, np.inf], [1e-41, 1, 1, 3e38, -np.inf]])
    x = bench.put(moving.astype(np.float32))
    load(bench, bench.put(np.ones((2, 1), np.float32)))
    multiply(bench, psum(5), x, 1, "begin=1")
    out = result(bench, psum(5), 1)
    bench.run()
    with np.errstate(all="ignore"):
        assert_bits(out.value, x.value.sum(0, keepdims=True))


def test_begin_marks_a_bank_as_unwritten_and_keeps_its_data():
    bench = Workbench()
    weights, x = bench.put(normal(32, 5, dtype=BF16)), bench.put(normal(32, 4, seed=1, dtype=BF16))
    load(bench, weights)
    # The second begin leaves cells 0 to 3 as they are; the third matmul then adds to two cells and overwrites two.
    for offset, flags in ((0, "begin=1"), (16, "begin=1"), (8, "")):
        multiply(bench, psum(4, offset=offset), x, 5, flags)
    out = result(bench, psum(8), 5)
    bench.run()
    p = measured_order(weights.value, x.value)
    assert_bits(out.value, np.hstack([p[:, :2], p[:, :2], p[:, :2] + p[:, 2:], p[:, 2:]]))


def test_loaded_weights_outlive_their_source():
    bench, w = Workbench(), normal(64, 64, dtype=BF16)
    weights, x = bench.put(w), bench.put(normal(64, 5, seed=1, dtype=BF16))
    load(bench, weights)
    bench.do("dve", f"memset dst={weights} dtype=bf16 partitions=64")
    multiply(bench, psum(5), x, 64, "begin=1")
    load(bench, weights)
    multiply(bench, psum(5, offset=20), x, 64)
    out = result(bench, psum(10), 64)
    bench.run()
    assert_bits(out.value, np.hstack([measured_order(w, x.value), np.zeros((64, 5), np.float32)]))


def test_column_groups_hold_their_own_weights():
    bench, x = Workbench(), normal(32, 7, dtype=BF16)
    moving, tiles = bench.put(x), [bench.put(normal(32, 32, seed=n, dtype=BF16)) for n in (1, 2)]
    for n, weights in enumerate(tiles):
        load(bench, weights, groups=f"row_groups=1 column_groups={1 << n}")
    for n in range(2):
        multiply(bench, psum(7, partition=32 * n), moving, 32, "begin=1", f"row_groups=1 column_groups={1 << n}")
    out = result(bench, psum(7), 64)
    bench.run()
    assert_bits(out.value, np.vstack([measured_order(weights.value, x) for weights in tiles]))


@pytest.mark.parametrize("parts", [["low", "high"], ["high"]])
def test_an_fp32_product_comes_in_parts(parts):
    bench, w, x = Workbench("trn1"), normal(127, 5), normal(127, 129, seed=1)
    weights, moving = bench.put(w), bench.put(x)
    for n, part in enumerate(parts):
        load(bench, weights, f"part={part}")
        multiply(bench, psum(129), moving, 5, f"part=whole begin={int(n == 0)}")
    out = result(bench, psum(129), 5)
    bench.run()
    if parts == ["high"]:
        w = (w.view(np.uint32) & 0xFFFFF000).view(np.float32)
    np.testing.assert_allclose(out.value, w.T.astype(np.float64) @ x, atol=2e-5)


def test_bytes_multiply_to_integers():
    bench = Workbench("trn1")
    weights, x = bench.put(random_bits(np.uint8, 128, 5)), bench.put(random_bits(np.uint8, 128, 129, seed=1))
    load(bench, weights)
    for n in range(12):
        multiply(bench, psum(129), x, 5, f"begin={int(n == 0)}")
    out = result(bench, psum(129, np.uint32), 5)
    bench.run()
    assert_bits(out.value, 12 * weights.value.T.astype(np.uint32) @ x.value)


@pytest.mark.parametrize(("target", "flag"), [("trn2", "transpose"), ("trn3", "transpose_flag")])
@pytest.mark.parametrize("dtype", [BF16, np.float32])
def test_a_transpose_moves_bits(target, flag, dtype):
    bench, a = Workbench(target), random_bits(dtype, 126, 5)
    identity = bench.put(np.eye(126, dtype=dtype))
    load(bench, bench.put(a), f"{flag}=1")
    multiply(bench, psum(126), identity, 5, "begin=1 end=1")
    out = result(bench, psum(126, dtype), 5)
    bench.run()
    assert out.value.tobytes() == a.T.tobytes()


def test_trn3_loads_forward_and_sums_into_bf16():
    bench = Workbench("trn3")
    weights, x = bench.put(normal(64, 5, dtype=BF16)), bench.put(normal(64, 6, seed=1, dtype=BF16))
    bench.do("pe", f"load_weights src={weights} dtype=bf16 rows=64 columns=5 {WHOLE_ARRAY} forward=1")
    multiply(bench, psum(6), x, 5, "begin=1 dst_type=bf16")
    out = result(bench, psum(6, BF16), 5)
    bench.run()
    assert_bits(out.value, measured_order(weights.value, x.value).astype(BF16))


@pytest.mark.parametrize(("weight_offset", "moving_offset"), [(0, 0), (128, 3), (0, 255)])
@pytest.mark.parametrize("perf", ["none", "double_pixel"])
def test_u8_with_quantisation_offsets_and_two_pixels_a_step(perf, weight_offset, moving_offset):
    bench = Workbench("trn1")
    weights, moving = bench.put(random_bits(np.uint8, 128, 37)), bench.put(random_bits(np.uint8, 128, 70, seed=1))
    # Two groups of 30 columns, which lie 36 apart.
    walk, sums = ("15:2,2:{}" if perf == "double_pixel" else "30,2:{}"), psum(60, np.int32)
    load(bench, weights, f"perf={perf} quant_offset={weight_offset * 0x101}")
    flags = f"perf={perf} quant_offset={moving_offset * 0x101} begin=1"
    multiply(bench, sums.walk(walk.format(30)), moving.walk(walk.format(36)), 37, flags)
    out = result(bench, sums, 37)
    bench.run()
    columns = moving.value[:, [*range(30), *range(36, 66)]].astype(np.int32)
    assert_bits(out.value, (weights.value.T.astype(np.int32) - weight_offset) @ (columns - moving_offset))


@pytest.mark.parametrize("size", [(1, 1, 1), (33, 5, 17), (128, 128, 300)])
@pytest.mark.parametrize("dtypes", [(ml_dtypes.float8_e4m3,) * 2, (ml_dtypes.float8_e5m2, ml_dtypes.float8_e4m3)])
def test_double_row(dtypes, size):
    (depth, columns, width), bench = size, Workbench("trn2")
    weights, moving = (bench.put((normal(depth, 608, seed=n) ** 3).astype(dtype)) for n, dtype in enumerate(dtypes))
    src = weights.walk(f"{columns}:-1,1:0,2:304", columns - 1)
    shape = f"rows={depth} columns={columns} {WHOLE_ARRAY} perf=double_row"
    bench.do("pe", f"load_weights src={src} dtype={src.type} {shape}")
    for flags in ("begin=1", "end=1"):
        multiply(bench, psum(width), moving.walk(f"{width},1:0,2:304"), columns, f"perf=double_row {flags}")
    out = result(bench, psum(width), columns)
    bench.run()
    planes = [tile.value.reshape(depth, 2, 304) for tile in (weights, moving)]
    assert_bits(out.value, 2 * double_row_order(planes[0][..., :columns], planes[1][..., :width]))


@pytest.mark.parametrize(
    ("dtype", "flags", "status", "message"),
    [
        (BF16, "perf=double_pixel", 1, "does not take"),
        (BF16, "quant_offset=0x101", 1, "only u8"),
        (ml_dtypes.float8_e4m3, "perf=double_row", 1, "third loop"),
        (np.uint8, "perf=double_column", 3, "no source describes"),
    ],
)
def test_a_mode_that_does_not_fit_is_refused(dtype, flags, status, message):
    bench = Workbench("trn2")
    load(bench, bench.put(np.ones((4, 4), dtype)), flags)
    assert message in bench.run(status)


def listed(bench, array, count, seed):
    """An indirect operand with a list for each 32 partitions, and the elements that it names."""
    rows, width = array.shape
    lists = np.random.default_rng(seed).integers(0, width, (-(-rows // 32), 64), np.uint16)
    indices = bench.put(lists.reshape(-1, 2, 32).transpose(0, 2, 1).reshape(-1, 2))
    taken = np.take_along_axis(array, lists[:, :count].repeat(32, 0)[:rows], 1)
    return indirect(indices, bench.put(array).offset, count, 3), taken


@pytest.mark.parametrize(("rows", "columns", "width"), [(32, 1, 1), (70, 33, 64), (128, 64, 47)])
def test_indirect_weights_and_moving_operands(rows, columns, width):
    bench, shape = Workbench("trn3"), f"dtype=bf16 rows={rows} columns={columns} {WHOLE_ARRAY}"
    weights, taken_weights = listed(bench, normal(rows, 200, dtype=BF16), columns, seed=0)
    moving, taken_moving = listed(bench, normal(rows, 300, seed=1, dtype=BF16), width, seed=1)
    bench.do("pe", f"load_weights src={weights} forward=1 {shape}")
    bench.do("pe", f"matmul dst={psum(width)} src={moving} begin=1 {shape}")
    out = result(bench, psum(width), columns)
    bench.run()
    assert_bits(out.value, measured_order(taken_weights, taken_moving))


@pytest.mark.parametrize(
    ("instruction", "status", "message"),
    [
        ("load_weights dtype=bf16", 3, "without `forward`"),
        ("load_weights dtype=f32 forward=1", 1, "is bf16, f16"),
        ("matmul dtype=bf16 dst=psum(0,0)[4] transpose=1", 1, "cannot be indirect"),
    ],
)
def test_an_indirect_operand_that_the_array_does_not_take(instruction, status, message):
    bench = Workbench("trn3")
    src, _ = listed(bench, normal(32, 8), 4, seed=0)
    bench.do("pe", f"{instruction} src={src} rows=32 columns=4 {WHOLE_ARRAY}")
    assert message in bench.run(status)
