"""Grids at run-time indices, shards of them, and stream buffers, against NumPy."""

import nki
import nki.isa as nisa
import nki.language as nl
import numpy as np
import opentrn
import pytest
from nki_bench import RNG, close, hbm, normal, run, same, saying, sb, to_hbm

pytestmark = pytest.mark.filterwarnings("error", "ignore:on a chip this needs")


def number(value, dtype=np.int32):
    return np.array([[value]], dtype)


def loaded(grid, **options):
    tile = nl.empty_like(grid, buffer=nl.sbuf)
    nisa.dma_copy(tile.data, grid.data, **options)
    return tile


def register_of(tile):
    register = nisa.register_alloc()
    nisa.register_load(register, tile)
    return register


@pytest.mark.parametrize("form", [lambda tile: tile, nisa.scalar_load, register_of])
def test_a_run_time_coordinate_in_each_dimension(form):
    @nki.jit
    def kernel(x, index):
        at = form(nl.load(index))
        grid = nl.tiles(x, tile_shape=(8, 4))
        block = nl.blocks(grid, block_shape=(1, 2))[1, 1, at]
        parts = [grid[at, 1, 3], grid[1, at, 3], grid[1, 0, at], grid[1, 0, 1::2][at], block, nl.tiles(block)[0, 1]]
        parts.append(nl.tiles(grid[0, at, 1], tile_shape=(4, 2))[1, 1])
        return [to_hbm(loaded(part).data) for part in parts]

    x = normal(3, 24, 28)
    expected = [x[2, 8:16, 12:16], x[1, 16:, 12:16], x[1, :8, 8:12], x[1, :8, 20:24], x[1, 8:16, 16:24]]
    expected += [x[1, 8:16, 20:24], x[0, 20:, 6:8]]
    for actual, wanted in zip(run(kernel, x, number(2)), expected, strict=True):
        same(actual.reshape(wanted.shape), wanted)


def test_a_loop_on_the_chip_walks_grids_in_hbm_and_in_sbuf():
    @nki.jit
    def kernel(x):
        y = hbm(*x.shape)
        held = loaded(nl.tiles(x, tile_shape=(32, 8)))

        def reverse(i):
            row = nl.empty_like(held[0])
            nisa.tensor_copy(row.data, held[2 - i].data)
            nisa.dma_copy(nl.tiles(y, tile_shape=(32, 8))[i].data, row.data)

        nl.fori_loop(0, 3, reverse)
        return y

    x = normal(96, 16)
    same(run(kernel, x), x.reshape(3, 32, 16)[::-1].reshape(96, 16))


@pytest.mark.parametrize("dtype", [np.int32, np.uint32])
def test_offsets_in_elements(dtype):
    @nki.jit
    def kernel(x, offset):
        grid = nl.tiles(x, tile_shape=(8, 4))
        parts = []
        for at in map(nl.grid_element_offset, (16, nl.load(offset))):
            for source in (grid, loaded(grid)):
                parts += [source[at, 1], source[1, at], source[0, 1::2][at]]
        return [to_hbm(loaded(part).data) for part in parts]

    x = normal(24, 28)
    expected = [x[16:, 4:8], x[8:16, 16:20], x[:8, 20:24]] * 4
    for actual, wanted in zip(run(kernel, x, number(16, dtype)), expected, strict=True):
        same(actual, wanted)


def test_a_coordinate_past_the_tensor_stops_the_run_or_is_skipped():
    @nki.jit
    def kernel(x, index, mode):
        tile = nl.zeros((8, 4), x.dtype)
        nisa.dma_copy(tile, nl.tiles(x, tile_shape=(8, 4))[nl.load(index), 1].data, oob_mode=mode)
        return to_hbm(tile)

    same(kernel(normal(24, 8), number(3), nisa.oob_mode.skip), np.zeros((8, 4)))
    with pytest.raises(opentrn.ProgramError):
        kernel(normal(24, 8), number(3), nisa.oob_mode.error)


@pytest.mark.parametrize("rows", [5, 300])
def test_a_vector_gathers_rows(rows):
    @nki.jit
    def kernel(x, indices):
        y = hbm(indices.shape[0], x.shape[2])
        sources, results = (nl.tiles(tensor, tile_shape=(128, 16)) for tensor in (x, y))
        for i, j in np.ndindex(results.shape):
            chosen = nl.load(nl.tiles(indices, tile_shape=(128, 1))[i, 0].data)
            nisa.dma_copy(results[i, j].data, loaded(sources[1, chosen, j]).data)
        return y

    x = normal(2, rows, 20)
    indices = RNG.integers(0, rows, (200, 1), np.int32)
    same(run(kernel, x, indices), x[1, indices[:, 0]])


def test_a_vector_scatters_rows():
    @nki.jit
    def kernel(x, indices):
        y = hbm(*x.shape)
        nisa.dma_copy(nl.tiles(y, tile_shape=(8, 4))[nl.load(indices)].data, nl.load(x))
        return y

    x = normal(24, 12)
    order = RNG.permutation(24).astype(np.uint32)
    same(run(kernel, x, order[:, None])[order], x)


def test_shards_are_those_of_numpy():
    for extent in range(1, 12):
        for count in range(1, extent + 1):
            whole = np.arange(extent)
            for shard, part in enumerate(np.array_split(whole, count)):
                same(whole[nl.contiguous_indices(extent, shard_id=shard, num_shards=count)], part)
                turns = nl.interleaved_indices(extent, shard_id=shard, num_shards=count)
                same(whole[turns], whole[whole % count == shard])


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.reshape((40, 3, 10)),
        lambda x: nl.tiles(x, tile_shape=(20, 4)),
        lambda x: nl.blocks(x, tile_shape=(10, 4), block_shape=(2, 3)),
        lambda x: nl.tiles(x.reshape((2, 20, 30)), tile_shape=(8, 30)),
    ],
)
def test_a_stream_loads_one_step_ahead(view):
    @nki.jit
    def kernel(x):
        y = hbm(*x.shape)
        source, result = view(x), view(y)
        slots = nl.alloc_stream_buffers(source, buffer=nl.sbuf, dim=1, name="ahead")
        nisa.dma_copy(slots[0].data, source[:, 0].data)
        for k in range(source.shape[1]):
            if k + 1 < source.shape[1]:
                nisa.dma_copy(slots[k + 1].data, source[:, k + 1].data)
            nisa.tensor_scalar(slots[k].data, slots[k].data, nl.multiply, 2.0)
            nisa.dma_copy(result[:, k].data, slots[k].data)
        return y

    x = normal(40, 30)
    same(run(kernel, x), 2 * x)


def test_steps_share_their_slots():
    @nki.jit
    def kernel(x):
        slots = nl.alloc_stream_buffers(nl.tiles(x, tile_shape=(4, 4))[0], buffer=nl.sbuf, dim=0, dtype=nl.int32)
        assert slots.num_slots == 2
        for k in range(3):
            nisa.memset(slots[k].data, k)
        return to_hbm(slots[0].data), to_hbm(slots[1].data)

    first, second = run(kernel, normal(4, 11))
    same(first, np.tile([2, 2, 2, 0], (4, 1)))
    same(second, np.ones((4, 4)))


def test_streams_of_transposes_and_in_psum():
    @nki.jit
    def kernel(x):
        rows = nl.tiles(x, tile_shape=(16, 24))[:, 0]
        y = hbm(x.shape[0], x.shape[0])
        results = nl.tiles(y, tile_shape=(16, x.shape[0]))[:, 0]
        turned = nl.alloc_stream_buffers(rows, buffer=nl.sbuf, dim=0, transpose_axes=(1, 0))
        sums = nl.alloc_stream_buffers(results, buffer=nl.psum, dim=0)
        whole = nl.load_transpose2d(x)
        for k in range(rows.shape[0]):
            nisa.dma_transpose(turned[k].data, rows[k].data)
            nisa.nc_matmul(sums[k].data, turned[k].data, whole, accumulate=False)
            nisa.dma_copy(results[k].data, nl.copy(sums[k].data))
        return y

    x = normal(40, 24)
    close(run(kernel, x), x.astype(np.float64) @ x.T, 1e-4)


def test_mistakes():
    @nki.jit
    def kernel():
        grid = nl.tiles(hbm(64, 64), tile_shape=(8, 8))
        one, many = sb(1, 1, dtype=nl.int32), sb(4, 1, dtype=nl.int32)
        uneven = nl.tiles(nl.blocks(grid, block_shape=(2, 2))[::2])
        slots = nl.alloc_stream_buffers(grid, buffer=nl.sbuf, dim=0)
        refused = nisa.NkiValidationError
        mistakes = [
            (TypeError, "int32 or uint32", lambda: grid[sb(1, 1)]),
            (ValueError, "each partition", lambda: grid[sb(4, 2, dtype=nl.int32)]),
            (ValueError, "evenly", lambda: uneven[one]),
            (refused, "not supported", lambda: grid[one, one]),
            (refused, "not supported", lambda: nl.blocks(grid[one], block_shape=(1, 1))[one]),
            (refused, "not supported", lambda: grid[0, many]),
            (refused, "not supported", lambda: grid[1:][many]),
            (refused, "not supported", lambda: nl.tiles(grid[many], tile_shape=(2, 2))),
            (refused, "partitions", lambda: nl.tiles(sb(64, 8), tile_shape=(32, 8))[one]),
            (ValueError, "no multiple", lambda: grid[nl.grid_element_offset(4)]),
            (IndexError, "out of bounds", lambda: grid[nl.grid_element_offset(64)]),
            (ValueError, "negative", lambda: nl.grid_element_offset(-8)),
            (TypeError, "an integer", lambda: nl.grid_element_offset(True)),
            (ValueError, "one element", lambda: nl.grid_element_offset(many)),
            (ValueError, "must hold", lambda: nl.contiguous_indices(2, shard_id=0, num_shards=3)),
            (TypeError, "an integer", lambda: nl.interleaved_indices(2, shard_id=False, num_shards=1)),
            (IndexError, "out of bounds", lambda: slots[-1]),
            (IndexError, "out of bounds", lambda: slots[8]),
            (TypeError, "is traced", lambda: slots[one]),
            (TypeError, "not iterable", lambda: list(slots)),
            (ValueError, "nl.sbuf or nl.psum", lambda: nl.alloc_stream_buffers(grid, buffer=nl.hbm, dim=0)),
            (ValueError, "no dimension", lambda: nl.alloc_stream_buffers(grid, buffer=nl.sbuf, dim=2)),
            (refused, "not supported", lambda: nl.alloc_stream_buffers(grid, buffer=nl.sbuf, dim=0, address=(0, 0))),
        ]
        for kind, words, mistake in mistakes:
            with pytest.raises(kind, match=saying(words)):
                mistake()

    kernel.compile()


def test_a_run_time_column_of_a_tile_in_later_partitions():
    @nki.jit
    def kernel(x, index):
        grid = nl.tiles(nl.load(x)[32:, 2:], tile_shape=(32, 4))
        return to_hbm(nl.copy(grid[1, nl.load(index)].data))

    x = normal(96, 14)
    same(run(kernel, x, number(2)), x[64:, 10:])
