"""Small kernels and their data, for the tests of `neuronxcc.nki`."""

import math

import neuronxcc.nki as nki
import neuronxcc.nki.isa as nisa
import neuronxcc.nki.language as nl
import numpy as np

random = np.random.default_rng(0)


def whole_numbers(*shape, dtype=np.float32, low=-4, high=5):
    return random.integers(low, high, shape).astype(dtype)


def output(shape, dtype=np.float32):
    return nl.ndarray(shape, dtype, buffer=nl.shared_hbm)


def stored(tile):
    result = output(tile.shape, tile.dtype)
    nl.store(result, tile)
    return result


def on_tiles(function, *arrays, **options):
    """Runs a function of tiles."""

    def kernel(*tensors):
        tiles = function(*map(nl.load, tensors))
        return [*map(stored, tiles)] if isinstance(tiles, tuple) else stored(tiles)

    return nki.jit(kernel, **options)(*arrays)


def instructions(kernel, *arrays):
    counts = {}
    for each in nki.jit(kernel).profile(*arrays)["classes"]:
        counts[each["opcode"]] = counts.get(each["opcode"], 0) + each["count"]
    return counts


def tiled_matmul(left, right):
    """`left.T @ right` for any sizes, with block dimensions and masks."""
    (depth, rows), columns = left.shape, right.shape[1]
    result = output((rows, columns))
    k, m = nl.mgrid[0:128, 0:128]
    _, n = nl.mgrid[0:128, 0:512]
    p, f = nl.mgrid[0:128, 0:512]
    steps = math.ceil(depth / 128)
    for i in nl.affine_range(math.ceil(rows / 128)):
        held = nl.ndarray((steps, nl.par_dim(128), 128), left.dtype)
        for s in nl.affine_range(steps):
            held[s, k, m] = nl.load(left[s * 128 + k, i * 128 + m], mask=(s * 128 + k < depth) & (i * 128 + m < rows))
        for j in nl.affine_range(math.ceil(columns / 512)):
            total = nl.zeros((128, 512), nl.float32, buffer=nl.psum)
            for s in nl.affine_range(steps):
                inside = (s * 128 + p < depth) & (j * 512 + n < columns)
                moving = nl.load(right[s * 128 + p, j * 512 + n], mask=inside)
                total += nisa.nc_matmul(held[s][(s * 128 + k < depth) & (i * 128 + m < rows)], moving[inside])
            wanted = (i * 128 + p < rows) & (j * 512 + f < columns)
            nl.store(result[i * 128 + p, j * 512 + f], nl.copy(total, mask=wanted), mask=wanted)
    return result
