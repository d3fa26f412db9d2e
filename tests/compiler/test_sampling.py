"""Top-k, sorts, cumulative sums, routing and random bits: XLA's bits, on each chip, under the sanitizer."""

import os
import zlib

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import opentrn
import pytest
from harness import opentrn as command
from jax import lax
from lowered import execute

# Values that are made again from their keys are not known to be the inputs' NaNs.
pytestmark = pytest.mark.filterwarnings(r"ignore:warning\[nan\]")
EVERY = bool(os.environ.get("OPENTRN_EVERY"))
CHIPS = ["trn1", "trn2", "trn3"]
BF16 = ml_dtypes.bfloat16


class Bench:
    """Each case has its own seed, and without OPENTRN_EVERY one chip of its own."""

    def __init__(self, name, folder):
        seed = zlib.crc32(name.encode())
        self.rng, self.folder = np.random.default_rng(seed), folder
        self.chips = CHIPS if EVERY else [CHIPS[seed % 3]]

    def compile(self, function, inputs, chip):
        traced = jax.jit(function, keep_unused=True).trace(*inputs)
        source, neff = self.folder / "graph.hlo", self.folder / f"{chip}.neff"
        source.write_text(traced.lower(lowering_platforms=("tpu",)).as_text(dialect="hlo"))
        command("compile", source, "--target", chip, "--output", neff)
        return opentrn.load(neff), jax.tree.leaves(traced.out_info)

    def assert_same(self, function, *inputs, reference=None):
        expected = jax.tree.leaves((reference or jax.jit(function))(*inputs))
        for chip in self.chips:
            model, shapes = self.compile(function, inputs, chip)
            for ours, theirs in zip(execute(model, inputs, shapes, check=True), expected, strict=True):
                np.testing.assert_array_equal(bits(ours), bits(np.asarray(theirs, ours.dtype)), chip)

    def microseconds(self, function, *inputs):
        return self.compile(function, inputs, "trn2")[0].profile().total_ns / 1000

    def awkward(self, shape, dtype, subnormals=True):
        """Each row has its own mix of ties, neighbouring values, extremes and any bits at all."""
        dtype = np.dtype(dtype)
        unsigned = np.dtype(f"u{dtype.itemsize}")
        anything = self.rng.integers(0, np.iinfo(unsigned).max, shape, unsigned, endpoint=True)
        centres = self.rng.choice(anything.ravel(), 3)
        near = self.rng.choice(centres, shape) + self.rng.integers(0, 600, shape).astype(unsigned)
        if dtype.kind in "iu":
            ends = np.array([np.iinfo(dtype).min, np.iinfo(dtype).max, 0, 1], dtype)
        else:
            ends = np.array([np.nan, np.inf, 0, ml_dtypes.finfo(dtype).max], dtype)
            ends = np.concatenate([ends, -ends])
        kinds = [anything, near, self.rng.choice(centres, shape), bits(self.rng.choice(ends, shape))]
        shares = self.rng.dirichlet([0.3] * 4, shape[:-1]).cumsum(-1)[..., None, :3]
        x = np.choose((self.rng.random((*shape, 1)) > shares).sum(-1), kinds).view(dtype)
        if dtype.kind in "iu":
            return x
        with np.errstate(invalid="ignore"):
            if not subnormals:
                # XLA's CPU back end compares them as zeros.
                x = np.where((x != 0) & (np.abs(x) < ml_dtypes.finfo(dtype).tiny), dtype.type(1), x)
            if dtype == BF16:
                # It keeps only the sign of a NaN in bf16.
                x = np.where(np.isnan(x), np.copysign(dtype.type(np.nan), x), x)
        return x

    def whole(self, shape, dtype, low=-4, high=5):
        """Sums of these are exact in any order."""
        return self.rng.integers(low, high, shape).astype(dtype)


def bits(x):
    return x.view(f"u{x.dtype.itemsize}")


@pytest.fixture
def bench(request, tmp_path):
    return Bench(request.node.name, tmp_path)


def cases(usual, more):
    return usual + more * EVERY


@pytest.mark.parametrize(
    ("shape", "k", "dtype"),
    cases(
        [
            ((5, 20011), 50, "f4"),
            ((6, 9000), 21, BF16),
            ((300, 37), 5, "f4"),
            ((9, 7), 7, "i4"),
            ((2, 3, 3168), 256, "f4"),
            ((7, 5000), 1, "u4"),
            ((4, 700), 130, "i1"),
            ((20, 1500), 16, "i4"),
        ],
        [((8, 128256), 50, t) for t in ("f4", BF16)]
        + [((1, 25600), 2048, "f4"), ((130, 4097), 8, "f2"), ((40, 8192), 256, "f4"), ((2048, 128), 8, "f4")],
    ),
)
def test_top_k(bench, shape, k, dtype):
    bench.assert_same(lambda x: lax.top_k(x, k), bench.awkward(shape, dtype))


def test_groups_whose_maxima_differ_only_in_their_low_bits(bench):
    close = bench.whole((32, 16032), "i4", 0, 700) + np.float32(1).view("i4")
    bench.assert_same(lambda x, keys: (lax.top_k(x, 64), jnp.argsort(keys)[:, -40:]), close.view("f4"), close)


def test_top_k_when_nearly_all_is_masked(bench):
    x = np.full((3, 6000), -np.inf, "f4")
    x[0, [5999, 17, 3000]] = [0.0, -0.0, np.finfo("f4").min]
    x[1, ::2] = -np.nan
    bench.assert_same(lambda x: lax.top_k(x, 20), x)


SORTS = {
    "values": jnp.sort,
    "positions": jnp.argsort,
    "descending": lambda x: jnp.argsort(x, descending=True),
    "columns": lambda x: jnp.sort(x.T, 0),
    "payload": lambda x: lax.sort_key_val(x, x[::-1]),
    "top": lambda x: (jnp.sort(x)[:, -9:], jnp.argsort(x)[:, -9:-2]),
    "bottom": lambda x: (jnp.sort(x)[:, 1:9], jnp.argsort(x, descending=True)[:, :9]),
}


@pytest.mark.parametrize(
    ("name", "shape", "dtype"),
    cases(
        [
            ("values", (3, 3000), "f4"),
            ("values", (200, 45), BF16),
            ("values", (1, 20000), "i4"),
            ("positions", (3, 2500), "f4"),
            ("positions", (2, 5000), "u1"),
            ("descending", (130, 50), "f2"),
            ("columns", (5, 600), "u4"),
            ("payload", (4, 900), "i4"),
            ("top", (6, 5003), "f4"),
            ("bottom", (6, 5003), BF16),
        ],
        [(name, shape, "f4") for name in SORTS for shape in [(2, 70000), (300, 130), (3, 40)]],
    ),
)
def test_sort(bench, name, shape, dtype):
    bench.assert_same(SORTS[name], bench.awkward(shape, dtype, subnormals=False))


@pytest.mark.parametrize(("shape", "dtype"), [((3, 40), "f4"), ((2, 1500), "f4"), ((5, 700), "f2")])
def test_a_sort_keeps_every_bit_of_its_nans(bench, shape, dtype):
    def sorts(x, numbers):
        return jnp.sort(x), jnp.sort(x, descending=True), jnp.sort(numbers)

    x = bench.whole(shape, dtype)
    nans = bits(x)[-1, ::7]
    nans[:] = bench.rng.integers(1, np.iinfo(nans.dtype).max, nans.size) | bits(np.array(np.inf, dtype)) | 1
    bench.assert_same(sorts, x, -bench.whole(shape, dtype))


def test_approximate_top_k_is_exact(bench):
    x = bench.rng.permutation(4 * 9001).reshape(4, 9001).astype("f4")
    bench.assert_same(lambda x: lax.top_k(x, 12), x, reference=lambda x: lax.approx_max_k(x, 12))


@pytest.mark.parametrize(
    ("shape", "axis", "dtype"),
    [((12, 5003), 1, "f4"), ((3, 4096), 1, BF16), ((70, 33), 0, "f4"), ((9, 2000), 1, "i4"), ((1500,), 0, "u1")],
)
def test_argmax_and_argmin(bench, shape, axis, dtype):
    x = bench.awkward(shape, dtype, subnormals=False)
    numbers = np.where(x == x, x, x.dtype.type(0))
    bench.assert_same(lambda *all: [f(x, axis) for x in all for f in (jnp.argmax, jnp.argmin)], x, numbers)


@pytest.mark.parametrize("dtype", ["i4", "u4"])
def test_extremes_of_words(bench, dtype):
    bench.assert_same(lambda x: (x.max(1), x.min(1), x.max(0), x.min()), bench.awkward((40, 301), dtype))


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(("shape", "axis"), [((3, 20000), 1), ((2, 10007), 1), ((700, 6), 0), ((300, 20), 1)])
def test_cumulative_reductions(bench, shape, axis, reverse):
    def totals(x, signs, words):
        sums = [lax.cumsum(each, axis, reverse) for each in (x, words, (x > 0).astype("i4"))]
        return *sums, lax.cummax(x, axis, reverse), lax.cummin(x, axis, reverse), lax.cumprod(signs, axis, reverse)

    x = bench.whole(shape, "f4", 1, 400) * bench.rng.choice(np.array([-1, 1], "f4"), shape)
    bench.assert_same(totals, x, np.sign(x).astype(BF16), bench.awkward(shape, "i4"))


def test_cumulative_sums_of_weights_never_fall(bench):
    x = bench.rng.exponential(size=(2, 30000)).astype("f4") ** 8
    x[1, 20000], x[1, 25000] = np.inf, np.nan
    model, shapes = bench.compile(lambda x: x.cumsum(1), [x], "trn2")
    (sums,) = execute(model, [x], shapes)
    np.testing.assert_allclose(sums, x.cumsum(1, "f8"), rtol=1e-5)
    assert (np.diff(sums[0]) >= 0).all()


def test_random_bits(bench):
    def draws(key, logits):
        kept = jax.random.bernoulli(key, 0.9, logits.shape)
        return jax.random.bits(key, (77, 301)), jax.random.uniform(key, (999,)), jnp.where(kept, logits, 0)

    bench.assert_same(draws, np.array([7, 1 << 31], "u4"), bench.whole((4, 3000), "f4"))


@pytest.mark.parametrize("length", cases([77], [19, 1000, 4097]))
def test_associative_scans(bench, length):
    def scans(x):
        plain = [lax.associative_scan(op, x, axis=1) for op in (jnp.add, jnp.maximum)]
        # The first operand of each pair is no sum, though the graph has the same shape.
        return *plain, lax.associative_scan(lambda a, b: a - b, x, axis=1), lax.associative_scan(jnp.add, x.T, True)

    bench.assert_same(scans, bench.whole((3, length), "i4"))


@pytest.mark.parametrize(
    ("rows", "count", "width", "dtype"),
    [(500, 4100, 24, "f4"), (90, 250, 130, BF16), (70000, 3000, 1, "i4"), (3000, 13, 96, "f4"), (7, 33, 3, "f4")],
)
def test_scatters_with_repeats(bench, rows, count, width, dtype):
    def scatters(x, indices, updates):
        at = x.at[indices]
        return at.add(updates), at.max(updates), at.add(3), at.add(updates[0]), at.min(updates[1])

    # A few places get most of the updates, and some are out of range on each side.
    common = bench.rng.choice(bench.rng.integers(0, rows, 5), count)
    indices = np.where(bench.rng.random(count) < 0.4, common, bench.rng.integers(-rows - 3, rows + 3, count))
    x, updates = bench.whole((rows, width), dtype, 1, 5), bench.whole((count, width), dtype, -1, 2)
    if dtype == "f4":
        updates[5, 0], updates[6, -1] = np.inf, -np.inf
    bench.assert_same(scatters, x, indices.astype("i4"), updates)


@pytest.mark.parametrize(("rows", "count", "dtype"), [(10, 40, "f4"), (3000, 700, "i4"), (10, 40, "u1")])
def test_a_scatter_subtracts_each_update_of_a_place(bench, rows, count, dtype):
    x, updates = bench.whole((rows, 3), dtype, 1, 5), bench.whole((count, 3), dtype, 1, 9)
    bench.assert_same(lambda x, at, updates: x.at[at].subtract(updates), x, bench.whole(count, "i4", 0, 9), updates)


@pytest.mark.parametrize(("shape", "count"), [((6,), 4), ((10, 3), 40), ((3000, 130), 300), ((5, 2), 2)])
def test_a_scatter_applies_any_function_once_for_each_repeat(bench, shape, count):
    def applied(x, at):
        return x.at[at].apply(lambda x: 3 * x + 1), x.astype("f4").at[at].apply(lambda x: 1 - x / 2)

    indices = np.where(bench.rng.random(count) < 0.1, shape[0], bench.whole(count, "i4", -2, 3))
    indices[-1] = indices[0] = 1
    bench.assert_same(applied, bench.whole(shape, "i4"), indices)


@pytest.mark.parametrize(("rows", "count", "dtype"), [(9, 8, "f4"), (9, 8, BF16), (300, 2, "f2"), (9000, 400, "f4")])
def test_a_scatter_keeps_the_signs_of_zeros(bench, rows, count, dtype):
    def scatters(x, indices, updates):
        at = x.at[indices]
        return at.add(updates), at.subtract(updates), at.add(1.0), at.multiply(updates)

    x = np.full((rows, 6), -0.0, dtype)
    updates = bench.rng.choice([-0.0, -0.0, 0.0, 1, -1], (count, 6)).astype(dtype)
    bench.assert_same(scatters, x, bench.whole(count, "i4", 0, 6), updates)


def test_a_scatter_combines_updates_in_their_order(bench):
    def later(x, indices, updates):
        dims = lax.ScatterDimensionNumbers((1,), (0,), (0,))
        computation = jax.make_jaxpr(lambda old, new: jnp.where(new != 0, new, old))(x[0, 0], x[0, 0]).jaxpr
        options = {"indices_are_sorted": False, "unique_indices": False, "mode": lax.GatherScatterMode.CLIP}
        named = {"update_jaxpr": computation, "update_consts": (), "dimension_numbers": dims, **options}
        return lax.scatter_p.bind(x, indices, updates, **named)

    bench.assert_same(later, bench.whole((9, 5), "i4"), bench.whole((700, 1), "i4", 0, 9), bench.whole((700, 5), "i4"))


@pytest.mark.parametrize(("count", "bins"), [(5000, 64), (3001, 1000), (700, 50257), (40, 5)])
def test_bincount(bench, count, bins):
    def counts(x, weights):
        return jnp.bincount(x, length=bins), jnp.bincount(x, weights, length=bins), jnp.zeros(bins).at[x].add(0.5)

    bench.assert_same(counts, bench.whole(count, "i4", 0, bins + 2), bench.whole(count, "f4", 1, 9))


@pytest.mark.parametrize(("edges", "count", "side"), [(9, 1000, "left"), (700, 6001, "right"), (5000, 64, "left")])
def test_searchsorted(bench, edges, count, side):
    x = bench.awkward((edges + count,), "f4", subnormals=False)
    bench.assert_same(lambda edges, x: jnp.searchsorted(edges, x, side), np.sort(x[:edges]), x[edges:])


@pytest.mark.parametrize(("tokens", "experts", "k"), [(300, 8, 2), (64, 600, 8)])
def test_routing_among_experts(bench, tokens, experts, k):
    def route(logits):
        weights, chosen = lax.top_k(logits, k)
        rows = jnp.arange(tokens)[:, None]
        dense = jnp.zeros_like(logits).at[rows, chosen].set(weights)
        # Some of these columns repeat, and some are out of range.
        added = logits.at[rows, chosen // 2 * 3].add(weights)
        places = jax.nn.one_hot(chosen.ravel(), experts, dtype="i4").cumsum(0)
        return dense, added, places, jnp.take_along_axis(logits, chosen, 1), jnp.argsort(chosen.ravel())

    bench.assert_same(route, bench.whole((tokens, experts), "f4", 1, 50))


def test_categorical_draws(bench):
    logits = bench.rng.normal(size=(6, 5000)).astype("f4")
    bench.assert_same(jax.random.categorical, np.array([3, 9], "u4"), logits)
