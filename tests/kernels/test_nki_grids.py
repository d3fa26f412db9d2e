"""Grids of tiles and blocks, against NumPy's slices."""

import nki
import nki.isa as nisa
import nki.language as nl
import numpy as np
import pytest
from nki_bench import hbm, normal, run, same, sb

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize("shape", [(300, 600), (256, 512), (5, 7), (2, 130, 257)])
def test_tile_by_tile_with_remainders(shape):
    @nki.jit
    def kernel(x):
        y = hbm(*x.shape)
        sources, results = (nl.tiles(tensor, tile_shape=(128, 256)) for tensor in (x, y))
        for place in np.ndindex(sources.shape):
            tile = nl.empty_like(sources[place], buffer=nl.sbuf)
            nisa.dma_copy(tile.data, sources[place].data)
            nisa.tensor_scalar(tile.data, tile.data, nl.add, float(place[-2] * 10 + place[-1]))
            nisa.dma_copy(results[place].data, tile.data)
        return y

    x = normal(*shape)
    rows, columns = np.indices(shape[-2:])
    same(run(kernel, x), x + (rows // 128 * 10 + columns // 256).astype(np.float32))


def test_a_block_moves_at_once_and_its_tiles_are_those_of_the_tensor():
    @nki.jit
    def kernel(x):
        y = hbm(*x.shape)
        sources, results = (nl.blocks(tensor, tile_shape=(32, 16), block_shape=(2, 3)) for tensor in (x, y))
        for place in np.ndindex(sources.shape):
            block = nl.empty_like(sources[place], buffer=nl.sbuf)
            nisa.dma_copy(block.data, sources[place].data)
            inner, outer = nl.tiles(block), nl.tiles(results[place])
            for within in np.ndindex(inner.shape):
                nisa.dma_copy(outer[within].data, inner[within].data)
        return y

    x = normal(160, 100)
    same(run(kernel, x), x)


def test_a_slice_with_gaps_is_packed_and_a_grid_is_retiled():
    @nki.jit
    def kernel(x):
        chosen = nl.tiles(x, tile_shape=(8, 4))[1::2, ::3]
        packed = nl.empty_like(chosen, buffer=nl.sbuf)
        nisa.dma_copy(packed.data, chosen.data)
        y = nl.alloc_tiles(tile_shape=(8, 2), element_shape=chosen.element_shape, buffer=nl.shared_hbm, dtype=x.dtype)
        halves = nl.tiles(packed, tile_shape=(8, 2))
        for column in range(halves.shape[1]):
            nisa.dma_copy(y[:, column].data, halves[:, column].data)
        return nl.tiles(y, tile_shape=y.element_shape).data

    x = normal(40, 28)
    same(run(kernel, x), x.reshape(5, 8, 7, 4)[1::2, :, ::3].reshape(16, 12))


def test_what_a_grid_says_of_itself():
    @nki.jit
    def kernel():
        grid = nl.tiles(hbm(300, 600), tile_shape=(128, 256))
        assert (grid.shape, grid.element_shape, grid.index_step_elements) == ((3, 3), (300, 600), (128, 256))
        assert (grid[-1, -1].data.shape, grid[-1, -1].tile_shape, grid[0].shape) == ((44, 88), (128, 256), (3,))
        assert [part.is_remainder for part in (grid[0, 0], grid[-1], grid[:2, :2])] == [False, True, False]
        assert (grid[:2, :2].data.shape, grid[0].data.shape) == ((128, 2, 2, 256), (128, 600))
        assert not grid.is_data_representable
        grouped = nl.blocks(grid, block_shape=(2, 2))
        assert (grouped.shape, grouped.index_step_elements, nl.tiles(grouped[1, 0]).shape) == (
            (2, 2),
            (256, 512),
            (1, 2),
        )
        assert nl.empty_like(sb(16, 3, 100), transpose_axes=(2, 1, 0)).shape == (100, 3, 16)
        assert nl.tiles(sb(128, 8), tile_shape=(32, 4))[2, 1].data._first_partition == 64
        mistakes = [
            (ValueError, lambda: grid.data),
            (IndexError, lambda: grid[0, 0][0]),
            (TypeError, lambda: grid[0.5]),
        ]
        mistakes += [(ValueError, lambda: grid[2:1]), (TypeError, lambda: nl.tiles(hbm(), tile_shape=[8, 8]))]
        for kind, mistake in mistakes:
            with pytest.raises(kind):
                mistake()

    kernel.compile()
