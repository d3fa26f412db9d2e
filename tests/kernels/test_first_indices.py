"""Random masks and index tiles of `neuronxcc.nki`, against NumPy."""

import neuronxcc.nki as nki
import neuronxcc.nki.language as nl
import numpy as np
import pytest
from first_bench import output, stored, whole_numbers

pytestmark = pytest.mark.filterwarnings("error")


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
