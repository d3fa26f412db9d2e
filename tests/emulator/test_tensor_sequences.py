"""Seeded sequences of loads, matmuls and transposes with any access patterns, against NumPy bit for bit."""

import ml_dtypes
import numpy as np
import pytest
from workbench import BF16, Workbench, assert_bits, measured_order, normal, psum, random_bits

WHOLE_ARRAY = "row_groups=15 column_groups=15"
WIDTH = 1600  # of the tile in SBUF
CELLS = 1024  # two banks of PSUM


def pattern(rng, counts, width):
    """A random walk with these counts that repeats no element: its text, its first element and all of them."""
    loops, reach = [], 1
    for count in counts:
        step = reach + int(rng.choice([0, 0, 0, 1, 3])) if loops else int(rng.choice([1, 1, 1, 1, 2]))
        loops.append((count, step * int(rng.choice([1, 1, 1, 1, -1]))))
        reach += (count - 1) * step
    positions = np.zeros(1, int)
    for count, step in loops:
        positions = np.add.outer(step * np.arange(count), positions).ravel()
    if reach > width:
        return pattern(rng, counts, width)
    positions += rng.integers(0, width - reach + 1) - positions.min()
    return ",".join(f"{count}:{step}" for count, step in loops), int(positions[0]), positions


def size(rng, *limits):
    most = int(rng.choice(limits))
    return int(rng.choice([most, rng.integers(1, most + 1)]))


def load(bench, tile, text, first, depth, columns, flags=""):
    shape = f"rows={depth} columns={columns} {WHOLE_ARRAY}"
    bench.do("pe", f"load_weights src={tile.walk(text, first)} dtype={tile.type} {shape} forward=1 {flags}")


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("dtype", [BF16, np.float16, np.float32, ml_dtypes.float8_e5m2])
def test_sequences_of_matmuls(dtype, seed):
    rng, bench = np.random.default_rng([seed, np.dtype(dtype).itemsize]), Workbench("trn3")
    values, spare = normal(128, WIDTH, seed=seed, dtype=dtype), normal(128, 200, seed=9, dtype=dtype)
    tile, fresh = bench.put(values), bench.put(spare)
    sums, written = np.zeros((128, CELLS), np.float32), np.zeros((128, CELLS), bool)
    bench.do("dve", f"memset dst={psum(CELLS)} dtype=f32 partitions=128")
    loads, expected = [], []
    for _ in range(6):
        columns = size(rng, 2, 16, 128, 128)
        loads.append((size(rng, 32, 128, 128), *pattern(rng, [columns], WIDTH)))

    def overwrite(first):
        first = min(first, WIDTH - 200)
        bench.do("dve", f"copy {tile.walk('200', first):dst} {fresh:src} partitions=128")
        values[:, first : first + 200] = spare

    for step in range(60):
        if step % 3 != 2:
            depth, text, first, positions = loads[rng.integers(len(loads))]
            load(bench, tile, text, first, depth, len(positions))
            weights = values[:depth, positions]
        if rng.random() < 0.2:
            overwrite(first)
        counts = [size(rng, 1, 8, 39, 39, 100), size(rng, 1, 1, 5)]
        src, src_first, src_positions = pattern(rng, counts[:: rng.choice([1, 1, -1])], WIDTH)
        dst, dst_first, cells = pattern(rng, counts if rng.random() < 0.5 else [counts[0] * counts[1]], CELLS)
        rows, begin = weights.shape[1], step == 0 or rng.random() < 0.2
        operands = f"dst={psum(1).walk(dst, dst_first)} src={tile.walk(src, src_first)} dtype={tile.type}"
        bench.do("pe", f"matmul {operands} rows={depth} columns={rows} {WHOLE_ARRAY} begin={int(begin)}")
        if begin:
            written[:rows, dst_first // 512 * 512 :][:, :512] = False
        product = measured_order(weights, values[:depth, src_positions])
        sums[:rows, cells] = np.where(written[:rows, cells], sums[:rows, cells], 0) + product
        written[:rows, cells] = True
        if step % 10 == 9:
            expected.append((bench.empty(128, CELLS), sums.copy()))
            bench.do("dve", f"copy {expected[-1][0]:dst} {psum(CELLS):src} partitions=128")
    bench.run()
    for out, value in expected:
        assert_bits(out.value, value)


@pytest.mark.parametrize("dtype", [ml_dtypes.float8_e5m2, BF16, np.float32])
def test_sequences_of_transposes(dtype):
    rng, bench, raw = np.random.default_rng(0), Workbench("trn3"), f"u{np.dtype(dtype).itemsize}"
    values = random_bits(dtype, 128, 400)
    tile, selection, expected = bench.put(values), bench.empty(128, 128, dtype), []
    for step in range(24):
        # The same place holds an identity, and then a permutation.
        if step % 4 == 0:
            depth = size(rng, 5, 128, 128)
        if step % 2 == 0:
            order = rng.permutation(depth) if step % 4 else np.arange(depth)
            picks = bench.put(np.eye(depth, dtype=dtype)[:, order])
            bench.do("dve", f"copy {selection.walk(str(depth)):dst} {picks:src} partitions={depth}")
        columns = size(rng, 3, 40, 128)
        text, first, positions = pattern(rng, [columns], 400)
        load(bench, tile, text, first, depth, columns, "transpose_flag=1")
        dst = psum(1, dtype).walk(*pattern(rng, [depth], 400)[:2])
        operands = f"dst={dst} src={selection.walk(str(depth))} dtype={tile.type} transpose_flag=1"
        bench.do("pe", f"matmul {operands} rows={depth} columns={columns} {WHOLE_ARRAY} begin=1")
        expected.append((bench.empty(columns, depth, dtype), values[order][:, positions].T))
        bench.do("dve", f"copy {expected[-1][0]:dst} {dst:src} partitions={columns}")
    bench.run()
    for out, value in expected:
        assert_bits(out.value.view(raw), value.view(raw))


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.uint32])
@pytest.mark.parametrize("shift", [0, 8, 100])
@pytest.mark.parametrize("step", [1, 2])
def test_the_vector_engine_transposes_blocks_onto_their_source_too(dtype, shift, step):
    bench, values = Workbench(), random_bits(dtype, 64, 300).copy()
    tile = bench.put(values)
    bench.do("dve", f"transpose {tile.walk('96', shift):dst} {tile.walk(f'96:{step}'):src} partitions=64")
    bench.run()
    blocks = values[:, : 96 * step : step].reshape(2, 32, 3, 32)
    values[:, shift : shift + 96] = blocks.transpose(0, 3, 2, 1).reshape(64, 96).copy()
    assert_bits(tile.value, values)


@pytest.mark.parametrize("element_size", [1, 2, 3, 4, 8])
@pytest.mark.parametrize("runs", [1, 3, 3 * 17, 3 * 40, 30])
def test_a_transposing_descriptor_whose_runs_are_not_its_rows(element_size, runs):
    bench, planes = Workbench(), random_bits(np.uint8, 3, 17, 40, element_size)
    bench.put(normal(1, 1))
    run = planes.nbytes // runs
    bench.tensor("a", np.pad(planes.reshape(runs, run), [(0, 0), (0, 5)]))
    bench.tensor("b", np.zeros((runs, run + 5), np.uint8))
    side = f"(0)[{run},{runs}:{run + 5}]"
    bench.block(f"transpose from=a{side} to=b{side} shape=[1,1,17,40] element_size={element_size}")
    bench.run()
    assert_bits(bench.tensors["b"], np.pad(planes.swapaxes(1, 2).reshape(runs, run), [(0, 0), (0, 5)]))
