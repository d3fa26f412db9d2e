"""The functions of nki.language, against NumPy and SciPy."""

import nki
import nki.language as nl
import numpy as np
import pytest
from nki_bench import RNG, close, normal, on_tiles, run, same, to_hbm
from scipy.special import softmax

BINARY = "add subtract multiply divide maximum minimum fmod mod equal not_equal less less_equal greater greater_equal"
BINARY += " logical_and logical_or logical_xor"


@pytest.mark.parametrize("shape", [(127, 3, 5), (127, 1, 1), (1, 3, 5), (127, 3, 1), ()])
def test_binary_functions_broadcast(shape):
    x, y = np.round(normal(127, 3, 5) * 4) + 0.5, np.round(normal(*shape) * 4) + 0.5

    def body(x, other=float(y.flat[0])):
        return tuple(getattr(nl, name)(*pair) for name in BINARY.split() for pair in ((x, other), (other, x)))

    expected = [getattr(np, name)(*pair) for name in BINARY.split() for pair in ((x, y), (y, x))]
    for result, wanted in zip(on_tiles(body, x, *[y] * bool(shape)), expected, strict=True):
        close(result, wanted)


def test_bitwise_functions():
    x, y = RNG.integers(0, 2**32, (5, 9), np.uint32), RNG.integers(0, 32, (5, 9), np.uint32)
    names = "bitwise_and bitwise_or bitwise_xor left_shift right_shift".split()
    results = on_tiles(lambda x, y: (*(getattr(nl, n)(x, o) for n in names for o in (y, 7)), nl.invert(x)), x, y)
    for result, wanted in zip(results, [*(getattr(np, n)(x, o) for n in names for o in (y, 7)), ~x], strict=True):
        same(result, wanted)


def test_rounding_is_exact_at_any_size():
    x = np.float32([[0, 0.5, 1.5, 2.5, 0.99999994, 1e-30, 2**23 - 0.5, 2**23 + 1, 2**24 + 2, 3e38, np.inf]]) * [
        [1],
        [-1],
    ]
    x, names = x.astype(np.float32), ["floor", "ceil", "trunc"]
    for result, name in zip(on_tiles(lambda x: tuple(getattr(nl, n)(x) for n in names), x), names, strict=True):
        same(result, getattr(np, name)(x))


def test_sine_and_cosine_reduce_their_range():
    x = normal(128, 64) * 1000
    sine, cosine, tangent = on_tiles(lambda x: (nl.sin(x), nl.cos(x), nl.tan(x / 4096)), x)
    close(sine, np.sin(x.astype(np.float64)), 2e-6)
    close(cosine, np.cos(x.astype(np.float64)), 2e-6)
    close(tangent, np.tan(x / 4096))


def test_functions_of_whole_tiles():
    def body(x, w):
        reduced = [function(x, 2) for function in (nl.sum, nl.prod, nl.max, nl.min, nl.mean, nl.var)]
        others = [nl.all(nl.greater(x, -1.0), 2), nl.softmax(x), nl.rms_norm(x, w, (1, 2), 21), nl.power(nl.abs(x), w)]
        return *reduced, *others, nl.where(nl.less(x, 0), w, x), nl.broadcast_to(w[:, :1], x.shape)

    x, w = normal(40, 3, 7), normal(1, 3, 7)
    expected = [function(x, 2) for function in (np.sum, np.prod, np.max, np.min, np.mean)] + [x.var(2, keepdims=True)]
    expected += [
        (x > -1).all(2),
        softmax(x, 2),
        x * w / np.sqrt((x * x).mean((1, 2), keepdims=True) + 1e-6),
        abs(x) ** w,
    ]
    expected += [np.where(x < 0, w, x), np.broadcast_to(w[:, :1], x.shape)]
    for result, wanted in zip(on_tiles(body, x, w), expected, strict=True):
        close(result, wanted)


def test_constants(tmp_path):
    table = normal(5, 7)
    np.save(tmp_path / "table.npy", np.asfortranarray(table.astype(">f4")))

    @nki.jit
    def kernel():
        tiles = [nl.load(nl.shared_constant(table)), nl.load_transpose2d(nl.shared_constant(tmp_path / "table.npy"))]
        return *map(to_hbm, [*tiles, nl.shared_identity_matrix(5)]), nl.full((3, 4097), -2, nl.int8, nl.shared_hbm)

    for result, wanted in zip(run(kernel), [table, table.T, np.eye(5), np.full((3, 4097), -2)], strict=True):
        same(result, wanted)
