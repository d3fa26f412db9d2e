"""Runs a few NKI instructions on arrays."""

import nki
import nki.isa as nisa
import nki.language as nl
import numpy as np

RNG = np.random.default_rng(7)


def saying(pattern):
    """A pattern for an error's own words. The error also quotes its line, which in a table of cases has them too."""
    return rf"(?m)^(?! {{4}}).*(?:{pattern})"


def normal(*shape, dtype=np.float32):
    return RNG.standard_normal(shape).astype(dtype)


def to_hbm(tile):
    result = nl.ndarray(tile.shape, tile.dtype, nl.shared_hbm)
    nisa.dma_copy(result, nl.copy(tile) if tile.buffer is nl.psum else tile)
    return result


def run(kernel, *args):
    """Runs under the sanitizer, and again in a shuffled schedule."""
    compiled = kernel.compile(*args)
    first, second = compiled.run(check=True), compiled.run(schedule_seed=3)
    for a, b in zip(*(r if isinstance(r, tuple | list) else [r] for r in (first, second)), strict=True):
        assert a.tobytes() == b.tobytes()
    return first


def on_tiles(body, *arrays, target="trn2"):
    """Loads the arrays, calls `body` on the tiles, and returns the tile or tiles that it gives."""

    def kernel(*tensors):
        results = body(*map(nl.load, tensors))
        return tuple(map(to_hbm, results)) if isinstance(results, tuple) else to_hbm(results)

    return run(nki.jit(kernel, platform_target=target), *arrays)


def into(shape, dtype, instruction, *args, buffer=nl.sbuf, **kwargs):
    dst = nl.ndarray(shape, dtype, buffer)
    instruction(dst, *args, **kwargs)
    return dst


def close(actual, expected, tolerance=1e-5):
    assert actual.shape == np.shape(expected)
    np.testing.assert_allclose(actual.astype(np.float64), expected, rtol=tolerance, atol=tolerance)


def same(actual, expected):
    assert actual.shape == np.shape(expected)
    np.testing.assert_array_equal(actual, expected)


def sb(*shape, dtype=nl.float32, **more):
    return nl.ndarray(shape or (128, 8), dtype, **more)


def ps(*shape, **more):
    return sb(*shape, buffer=nl.psum, **more)


def hbm(*shape, **more):
    return sb(*shape, buffer=nl.shared_hbm, **more)
