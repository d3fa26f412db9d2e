"""Complex numbers, transforms, factorisations and the smallest types, on the emulator, against NumPy and XLA."""

import os

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import opentrn
import pytest
import scipy.linalg
from harness import opentrn as command
from jax import lax
from lowered import execute
from opentrn._native import Graph

pytestmark = pytest.mark.filterwarnings("ignore::opentrn.PortabilityWarning")
EVERY = bool(os.environ.get("OPENTRN_EVERY"))
NAMES = {"float32": "f32", "complex64": "c64"}


def compiled(function, *inputs, **options):
    """By the rules that JAX has for every platform."""
    traced = jax.jit(function, keep_unused=True).trace(*inputs)
    model = opentrn.compile(traced.lower(lowering_platforms=("tpu",)).as_text(), **options)
    return execute(model, inputs, jax.tree.leaves(traced.out_info))


def factors(target, a, *results, config=""):
    """Each result is a type and the shape for one matrix."""
    graph = Graph()
    shapes = [jax.ShapeDtypeStruct(a.shape[:-2] + shape, dtype) for dtype, shape in results]
    parts = [(NAMES.get(x.dtype.name, "s32"), x.shape) for x in shapes]
    x = graph.parameter(NAMES[a.dtype.name], a.shape)
    values = graph.emit_tuple("custom-call", parts, x, custom_call_target=target, backend_config=config)
    return execute(opentrn.compile(graph.text("factors", values)), [a], shapes)


def normal(shape, dtype="c8", seed=0):
    parts = np.random.default_rng(seed).normal(size=(2, *shape))
    return (parts[0] + 1j * parts[1] if dtype == "c8" else parts[0]).astype(dtype)


def wide(x):
    return x.astype(np.result_type(x, np.float64))


def adjoint(x):
    return wide(x).conj().swapaxes(-1, -2)


def assert_near(ours, theirs, tolerance=4e-6):
    """Each matrix or row, beside its largest element."""
    axes = (-1, -2)[: np.ndim(theirs)]
    scale = np.abs(theirs).max(axes, keepdims=True, initial=0)
    assert ours.shape == theirs.shape
    assert (np.abs(ours - theirs) <= tolerance * scale).all(), np.nanmax(np.abs(ours - theirs) / scale)


def assert_orthonormal(columns, tolerance=4e-6):
    gram = adjoint(columns) @ columns
    assert_near(gram, np.broadcast_to(np.eye(gram.shape[-1]), gram.shape), tolerance)


def test_complex_functions_over_the_whole_range():
    sizes = [0.0, 1e-30, 1e-5, 0.3, 0.999, 1.0, 1.5, 7.0, 30.0, 1e6, 1e30]
    parts = np.array(sizes + [-size for size in sizes], "f4")
    z = np.stack(np.meshgrid(parts, parts), -1).view("c8").ravel()
    y = np.random.default_rng(0).permutation(z)
    spelt = {
        "exp": "exponential",
        "expm1": "exponential-minus-one",
        "log1p": "log-plus-one",
        "sin": "sine",
        "cos": "cosine",
    }
    names = [*spelt, *"abs sign log sqrt tan tanh sinh cosh asin acos asinh acosh atanh".split()]
    graph = Graph()
    x, other = graph.parameter("c64", z.shape), graph.parameter("c64", z.shape)
    results = [x * other, x / other, *(x.unary(spelt.get(name, name)).to("c64") for name in names)]
    ours = execute(opentrn.compile(graph.text("functions", results)), [z, y], [z] * len(results))
    with np.errstate(all="ignore"):
        exact = [wide(z) * y, wide(z) / y, *(getattr(np, name)(wide(z)) for name in names)]
    for name, got, want in zip(["*", "/", *names], ours, exact, strict=True):
        if name == "log1p":
            want = np.where(abs(z) < 1e-9, z, want)
        holds = np.abs(want) < 1e38
        wrong = holds & ~(np.abs(got - np.where(holds, want, 0)) <= 1e-5 * np.abs(want) + 1e-37)
        assert not wrong.any(), (name, z[wrong], got[wrong], want[wrong])


def test_complex_arrays_in_every_kind_of_operation():
    def function(z, w, index):
        image = z.reshape(1, 5, 7)
        loop = lax.while_loop(lambda s: jnp.abs(s[0]).max() < 50, lambda s: (s[0] * (1 + 1j), s[1] + 1), (z, 0))
        return (
            z @ w.T,
            z.real @ w.T,
            lax.conv(image, w.reshape(7, 5, 1) * np.complex64([1j, 2, 3 - 1j]), (2,), "SAME"),
            [z.sum(0), z.prod(1), z.max(0), z.min(), jnp.cumsum(z, 1), jnp.cumprod(z, 0)],
            lax.reduce_window(z, np.complex64(0), lax.add, (2, 3), (1, 2), "SAME"),
            [z[index], z.at[index].add(w[:3]), z.at[index[:2]].set(1j), z.at[index].multiply(w[:3])],
            [jnp.sort(z, 1), jnp.argsort(z, 0), z == w, z < w, jnp.where(z.imag > 0, z, w), z**w, z**3],
            [jnp.pad(z[::-1, 1::2].T, 1, constant_values=2j), lax.dynamic_slice(z, index[:2], (2, 2))],
            [z.astype(bool), z.view("f4"), lax.rsqrt(z), jax.nn.sigmoid(z), jnp.arange(4, dtype="c8"), z[:0]],
            loop,
            lax.cond(index[0] > 1, lambda: z.conj(), lambda: w),
            jax.grad(lambda z: jnp.abs(jnp.fft.ifft(z * w)).sum())(z),
        )

    inputs = normal((5, 7)), normal((5, 7), seed=1), np.int32([3, 0, 3])
    theirs = jax.tree.leaves(jax.jit(function)(*inputs))
    for number, (got, want) in enumerate(zip(compiled(function, *inputs), theirs, strict=True)):
        np.testing.assert_allclose(got, want, rtol=2e-5, atol=2e-5, err_msg=f"output {number}")


def test_c128_is_narrowed_as_f64_is():
    text = """HloModule m
    ENTRY main {
      z = c128[2] parameter(0)
      c = c128[2] constant({(1, -2), (0.5, 1e3)})
      ROOT y = c128[2] multiply(z, c)
    }"""
    z = normal((2,))
    with pytest.warns(match="narrowed to f32"):
        model = opentrn.compile(text)
    assert_near(execute(model, [z], [z])[0], z * [1 - 2j, 0.5 + 1e3j])


@pytest.mark.parametrize("length", [1, 2, 7, 128, 131, 262, 1000, *[4096, 10007, 2**18, 3 * 5 * 7 * 11 * 13] * EVERY])
def test_transforms_of_any_length(length):
    z = normal((3, length))

    def function(fft, z):
        return fft.fft(z), fft.ifft(z), fft.rfft(z.real), fft.irfft(z[:, : length // 2 + 1], length)

    ours = compiled(lambda z: function(jnp.fft, z), z, auto_cast="all" if length == 1000 else "none")
    for got, want in zip(ours, function(np.fft, wide(z)), strict=True):
        assert_near(got, want, 2e-6)


def test_transforms_of_several_dimensions():
    def function(fft, z):
        return fft.fftn(z), fft.ifft2(z), fft.rfftn(z.real), fft.irfftn(z, (3, 5, 6), (1, 2, 3)), fft.fft(z, axis=1)

    z = normal((2, 3, 5, 4))
    for got, want in zip(compiled(lambda z: function(jnp.fft, z), z), function(np.fft, wide(z)), strict=True):
        assert_near(got, want)


def with_values(values, rows, columns, dtype, is_hermitian=False):
    u = np.linalg.qr(wide(normal((rows, len(values)), dtype, 1)))[0]
    v = u if is_hermitian else np.linalg.qr(wide(normal((columns, len(values)), dtype, 2)))[0]
    return u * values @ adjoint(v)


def awkward(rows, columns, dtype, is_hermitian=False):
    """Plain, ill-conditioned, of low rank, with repeated values, huge, tiny, diagonal and zero."""
    steps = np.arange(min(rows, columns))
    plain = normal(steps.shape, "f4")
    spectra = [plain, 10 ** (-12 * steps / len(steps)), plain * (steps < 2), 1.0 - 3 * (steps % 2)]
    matrices = [with_values(values, rows, columns, dtype, is_hermitian) for values in spectra]
    others = [matrices[0] * 1e30, matrices[0] * 1e-30, np.eye(rows, columns), np.zeros((rows, columns))]
    return np.stack(matrices + others).astype(dtype)


SIZES = [(1, 1, "f4"), (13, 6, "f4"), (5, 9, "c8"), *[(70, 70, "f4"), (150, 67, "c8"), (2, 2, "c8")] * EVERY]


@pytest.mark.parametrize("rows, columns, dtype", [*SIZES, (66, 67, "f4")])
def test_qr(rows, columns, dtype):
    a = awkward(rows, columns, dtype)
    q, r, all_q, all_r = compiled(lambda a: (jnp.linalg.qr(a), jnp.linalg.qr(a, "complete")), a)
    assert_orthonormal(all_q)
    assert_near(wide(q) @ r, a)
    assert_near(wide(all_q) @ all_r, a)
    assert_near(r[0], np.linalg.qr(wide(a[0]))[1], 1e-4)


@pytest.mark.parametrize(
    "size, dtype", [(1, "f4"), (12, "f4"), (7, "c8"), *[(2, "f4"), (65, "f4"), (40, "c8")] * EVERY]
)
def test_eigh(size, dtype):
    a = awkward(size, size, dtype, is_hermitian=True)
    half = np.where(np.tri(size, dtype=bool), a, np.nan)
    given, config = (half, "1") if dtype == "f4" else (adjoint(half).astype(dtype), "0")
    vectors, values = factors("Eigh", given, (dtype, (size, size)), ("f4", (size,)), config=config)
    assert_orthonormal(vectors)
    assert_near(values[:, None], np.linalg.eigvalsh(wide(a))[:, None])
    assert_near(wide(vectors) * values[:, None] @ adjoint(vectors), a, 1e-5)


@pytest.mark.parametrize("rows, columns, dtype", SIZES)
def test_svd(rows, columns, dtype):
    a = awkward(rows, columns, dtype)
    k = min(rows, columns)
    values, u, vh = factors("OpentrnSvd", a, ("f4", (k,)), (dtype, (rows, rows)), (dtype, (columns, columns)))
    assert_orthonormal(u)
    assert_orthonormal(vh)
    assert_near(values[:, None], np.linalg.svd(wide(a), compute_uv=False)[:, None])
    assert_near(wide(u[..., :k]) * values[:, None] @ vh[:, :k], a, 1e-5)


@pytest.mark.parametrize("rows, columns, dtype", SIZES[:3])
def test_lu(rows, columns, dtype):
    a = awkward(rows, columns, dtype)
    k = min(rows, columns)
    lu, pivots, order = factors("LuDecomposition", a, (dtype, (rows, columns)), ("i4", (k,)), ("i4", (rows,)))
    lower = np.tril(wide(lu), -1)[..., :k] + np.eye(rows, k)
    assert_near(lower @ np.triu(lu)[:, :k], np.take_along_axis(a, order[..., None], 1))
    np.testing.assert_array_equal(pivots[0], scipy.linalg.lu_factor(a[0])[1])


def test_what_is_not_finite_ends_and_shows():
    a = np.stack([np.full((3, 3), each, "f4") for each in (np.nan, np.inf, 1)])
    (singular,) = factors("OpentrnSvd", a, ("f4", (3,)))
    _, values = factors("Eigh", a, ("f4", (3, 3)), ("f4", (3,)), config="1")
    assert np.isnan(singular[:2]).all() and np.isnan(values[:2]).all()
    assert_near(values[2], np.array([0, 0, 3]))


def test_complex_triangles():
    a = normal((2, 5, 5)) + 4 * np.eye(5, dtype="c8")
    forms = [dict(zip(["left_side", "lower", "transpose_a", "conjugate_a", "unit_diagonal"], flags, strict=True))
             for flags in [(1, 1, 0, 0, 0), (0, 1, 1, 1, 0), (1, 0, 1, 0, 1), (0, 0, 0, 1, 0)]]  # fmt: skip

    def function(a, b):
        solved = [lax.linalg.triangular_solve(a, b, **{k: bool(v) for k, v in form.items()}) for form in forms]
        return *solved, jnp.linalg.cholesky(a @ a.conj().mT)

    inputs = a, normal((2, 5, 5), seed=1)
    for got, want in zip(compiled(function, *inputs), jax.jit(function)(*inputs), strict=True):
        assert_near(got, np.asarray(want))


RARE = ["float4_e2m1fn", "float8_e8m0fnu", "float8_e4m3fnuz", "float8_e4m3b11fnuz", "float8_e5m2fnuz"]


@pytest.mark.parametrize("name", RARE)
def test_every_value_and_every_tie_of_a_small_float(name):
    dtype = np.dtype(getattr(ml_dtypes, name))
    every = np.arange(2 ** ml_dtypes.finfo(dtype).bits, dtype="u1").view(dtype)
    values = np.unique(every.astype("f8"))
    ties = ((values[1:] + values[:-1]) / 2).astype("f4")
    beyond = np.nanmax(values) * np.linspace(1, 1.9, 61)
    x = np.concatenate([values, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), beyond, [0, np.inf, 1e-45]])
    x = np.concatenate([x, -x]).astype("f4")
    ours = compiled(lambda every, x: (every.astype("f4"), x.astype(dtype), jnp.asarray(every[:9]) * every[3]), every, x)
    np.testing.assert_array_equal(ours[0], every.astype("f4"))
    np.testing.assert_array_equal(ours[1].view("u1"), x.astype(dtype).view("u1"))
    np.testing.assert_array_equal(ours[2].view("u1"), (every[:9] * every[3]).view("u1"))


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4])
def test_four_bit_integers(dtype):
    every = np.arange(16, dtype="u1").view(dtype)

    def function(x, y, floats, words):
        return (
            [x + y, x - y, x * y, x & y, lax.max(x, y), x < y, x.astype("f4"), x.astype("i4"), x.T[::-1] + every],
            [floats.astype(dtype), words.astype(dtype), lax.bitcast_convert_type(words, dtype)],
            lax.bitcast_convert_type(x.reshape(16, 8, 2), "u1"),
            x.astype(jnp.bfloat16) @ floats.astype(jnp.bfloat16)[:16],
        )

    x = np.tile(every, (16, 1))
    inputs = x, x.T.copy(), np.arange(-20, 20, 1.25, "f4"), np.int32([-9, 100, 7, -(2**31), 0x12345678])
    # XLA's CPU back end has no such product.
    (product,) = compiled(lambda x, y: lax.dot(x, y, preferred_element_type="i4"), x.T.copy(), x)
    np.testing.assert_array_equal(product, x.T.astype("i4") @ x.astype("i4"))
    theirs = jax.tree.leaves(jax.jit(function)(*inputs))
    for number, (got, want) in enumerate(zip(compiled(function, *inputs), theirs, strict=True)):
        np.testing.assert_array_equal(got.astype("f8"), np.asarray(want).astype("f8"), f"output {number}")


@pytest.mark.parametrize("dtype", [ml_dtypes.float8_e4m3fn, ml_dtypes.float4_e2m1fn])
def test_scaled_dot(dtype):
    a, b = (normal((rows, 64), "f4", rows).astype(dtype) for rows in (5, 3))
    scales = [(2.0 ** np.arange(-rows, rows)).reshape(rows, 2).astype(ml_dtypes.float8_e8m0fnu) for rows in (5, 3)]

    def function(a, b, left, right):
        dims = ((1,), (1,)), ((), ())
        return lax.scaled_dot(
            a, b, lhs_scale=left, rhs_scale=right, dimension_numbers=dims, preferred_element_type="f4"
        )

    left, right = (x.astype("f8") * scale.astype("f8").repeat(32, 1) for x, scale in zip((a, b), scales, strict=True))
    assert_near(compiled(function, a, b, *scales)[0], left @ right.T)


def test_the_evaluator_agrees(tmp_path):
    def function(z, small):
        return (
            jnp.fft.fft(jnp.exp(z)) @ z.T,
            jnp.linalg.qr(z.real)[1],
            small + small,
            small.astype(ml_dtypes.float8_e5m2fnuz),
        )

    traced = jax.jit(function).trace(normal((4, 6)), np.zeros(40, ml_dtypes.int4))
    graph, neff = tmp_path / "graph.hlo", tmp_path / "graph.neff"
    graph.write_text(traced.lower(lowering_platforms=("tpu",)).as_text(dialect="hlo"))
    command("compile", graph, "--output", neff)
    command("verify", neff, "--hlo", graph)
