"""Division, roots, powers, logarithms and conversions against NumPy, where their last bit shows."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import opentrn
import pytest
from jax import lax

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::opentrn.PortabilityWarning")

WHOLE = np.arange(1, 1001, dtype="f4")
EXPONENTS = np.arange(-149, 128)
POWERS_OF_TWO = np.ldexp(np.float32(1), EXPONENTS)
SPECIAL = np.float32([0, 1e-45, 1e-40, 1.2e-38, 1e-30, 0.3, 1, 2, 3, 1e30, 3.4028235e38, np.inf, np.nan])
SPECIAL = np.concatenate([SPECIAL, -SPECIAL])


def compiled(function, *arguments, **options):
    return opentrn.compile(jax.jit(function).lower(*arguments).compiler_ir("hlo"), **options)


def on_chip(function, *arguments, **options):
    model = compiled(function, *arguments, **options)
    given = [np.ravel(x).view(spec.dtype).reshape(spec.shape) for x, spec in zip(arguments, model.inputs, strict=True)]
    (result,) = model.run(given).values()
    wanted = jax.eval_shape(function, *arguments)
    return result.reshape(-1).view(wanted.dtype).reshape(wanted.shape)


def assert_same(got, expected):
    """The signs of zeros too."""
    expected = np.asarray(expected).astype(got.dtype)
    np.testing.assert_array_equal(got.astype("f8"), expected.astype("f8"))
    np.testing.assert_array_equal(np.signbit(got[got == 0]), np.signbit(expected[got == 0]))


def assert_near(got, expected, places):
    """Within so many units of the last place."""
    rounded = expected.astype("f4")
    is_finite = np.isfinite(rounded)
    np.testing.assert_array_equal(got[~is_finite], rounded[~is_finite])
    error = np.abs(got - expected) / np.spacing(np.minimum(np.abs(rounded), np.float32(3e38)))
    assert error[is_finite].max() <= places


def assert_quotients(got, a, b):
    """Towards the subnormals, one that is not exact may be rounded the other way."""
    is_tiny = (np.abs(a / b) < 2.0**-100) & (a / b != 0)
    assert_same(got[~is_tiny], (a / b)[~is_tiny])
    assert_near(got, a.astype("f8") / b, 1)


def any_floats(seed, count=50_000):
    """Every finite f32 is as likely as any other."""
    floats = np.random.default_rng(seed).integers(0, 1 << 32, count, dtype="u4").view("f4")
    return np.where(np.isfinite(floats), floats, np.float32(1))


def pairs(a, b):
    return [each.ravel() for each in np.meshgrid(a, b)]


@pytest.mark.parametrize("target", ["trn1", "trn2", "trn3"])
def test_division_is_numpys(target):
    rng = np.random.default_rng(1)
    cases = [pairs(SPECIAL, SPECIAL), pairs(WHOLE[:200], WHOLE[:200]), [any_floats(2), any_floats(3)]]
    cases.append(rng.standard_normal((2, 50_000), dtype="f4"))
    a, b = np.concatenate(cases, axis=1)
    assert_quotients(on_chip(jnp.divide, a, b, target=target), a, b)


def test_exact_quotients_of_every_size():
    rng = np.random.default_rng(4)
    b, quotient = np.ldexp(rng.integers(1, 4096, (2, 100_000)), rng.integers(-149, 116, (2, 100_000)))
    exists = (b * quotient).astype("f4") == b * quotient
    assert_same(on_chip(jnp.divide, (b * quotient)[exists].astype("f4"), b[exists].astype("f4")), quotient[exists])


@pytest.mark.parametrize("divisor", [3, 41, 255, 0.1, 1e-40, 3e38])
def test_division_by_a_constant(divisor):
    a = np.concatenate([WHOLE * np.float32(divisor), any_floats(5, 5000), SPECIAL])
    assert_quotients(on_chip(lambda a: a / divisor, a), a, np.float32(divisor))


def test_roots():
    squares = np.arange(4097, dtype="f4") ** 2
    x = np.concatenate([squares, squares - 1, POWERS_OF_TWO, SPECIAL, any_floats(6)])
    assert_same(on_chip(jnp.sqrt, x), np.sqrt(x))
    assert_same(on_chip(lax.rsqrt, x), 1 / np.sqrt(x))
    assert_near(on_chip(jnp.cbrt, x), np.cbrt(x.astype("f8")), 1)
    roots = np.outer(np.arange(-255, 256), 2.0 ** np.array([-49, -20, 0, 34])).ravel()
    assert_same(on_chip(jnp.cbrt, (roots**3).astype("f4")), roots)


def test_every_exact_power_of_a_small_base():
    # (r^d)^(n/d) = r^n, for each odd number of up to 12 bits times some powers of two.
    odd, shift, d, n = np.meshgrid(np.arange(1, 4096, 2.0), np.arange(-12, 9), [1, 2, 4, 8], np.arange(-3, 16))
    root = np.ldexp(odd, shift)
    x, expected = root**d, root**n
    exists = (x.astype("f4") == x) & (expected.astype("f4") == expected)
    assert exists.sum() > 100_000
    assert_same(on_chip(jnp.power, x[exists].astype("f4"), (n / d)[exists].astype("f4")), expected[exists])


def test_other_powers_are_close():
    rng = np.random.default_rng(7)
    x = np.abs(any_floats(8))
    near_one = rng.uniform(0.5, 2, 50_000).astype("f4")
    cases = [[base, rng.uniform(-160, 130, 50_000) / np.log2(base)] for base in (x, near_one)]
    x, y = np.concatenate([*cases, pairs(SPECIAL, SPECIAL)], axis=1).astype("f4")
    assert_near(on_chip(jnp.power, x, y), x.astype("f8") ** y.astype("f8"), 6)


@pytest.mark.parametrize(
    "function, argument, expected",
    [
        (lambda n: 2.0**n, EXPONENTS, POWERS_OF_TWO),
        (jnp.exp2, EXPONENTS, POWERS_OF_TWO),
        (lambda n: jnp.ldexp(np.float32(1), n.astype("i4")), EXPONENTS, POWERS_OF_TWO),
        (lambda n: 10.0**n, np.arange(-10, 11), 10.0 ** np.arange(-10, 11)),
        (lambda n: (-3.0) ** n, np.arange(16), (-3.0) ** np.arange(16)),
        (lambda x: x**0.5, WHOLE**2, WHOLE),
        (lambda x: x**-0.5, 4.0 ** np.arange(-70, 60), 0.5 ** np.arange(-70, 60)),
        (lambda x: x**1.5, WHOLE[:255] ** 2, WHOLE[:255] ** 3),
        (jnp.log2, POWERS_OF_TWO, EXPONENTS),
        (lambda x: jnp.floor(jnp.log2(x)), POWERS_OF_TWO, EXPONENTS),
        (jnp.log10, 10.0 ** np.arange(-30, 31), np.arange(-30, 31)),
        (lambda x: jnp.log(x) / jnp.log(3.0), 3.0 ** np.arange(16), np.arange(16)),
        (lambda x: jnp.log(x) / jnp.log(x[1]), 7.0 ** np.arange(9), np.arange(9)),
        (lambda x: jnp.broadcast_to(x, (41, 1000)).mean(0), WHOLE, WHOLE),
        (jnp.log2, SPECIAL[[0, 6, 11, 12, 19]], [-np.inf, 0, np.inf, np.nan, np.nan]),
        (lambda n: 2.0**n, [-np.inf, -1e30, -151, 128, 1e30, np.inf, np.nan], [0, 0, 0, *[np.inf] * 3, np.nan]),
    ],
)
def test_whole_powers_and_logarithms(function, argument, expected):
    assert_same(on_chip(function, np.float32(argument)), expected)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16])
def test_narrow_floats(dtype):
    n, whole = np.arange(-24, 16).astype(dtype), WHOLE[:15].astype(dtype)
    powers = (2.0 ** n.astype("f8")).astype(dtype)
    assert_same(on_chip(jnp.log2, powers), n)
    assert_same(on_chip(jnp.exp2, n), powers)
    assert_same(on_chip(jnp.power, np.full_like(n, 2), n), powers)
    assert_same(on_chip(jnp.sqrt, whole * whole), whole)
    every = np.arange(1 << 16, dtype="u2").view(dtype)
    divisors = np.random.default_rng(9).permutation(every)
    assert_same(on_chip(jnp.divide, every, divisors), every.astype("f4") / divisors.astype("f4"))
    assert_same(on_chip(jnp.sqrt, every[every != 0]), np.sqrt(every[every != 0].astype("f4")))


def test_ldexp_keeps_every_bit():
    x, n = any_floats(10), np.random.default_rng(11).integers(-40, 40, 50_000, dtype="i4")
    assert_same(on_chip(jnp.ldexp, x, n), np.ldexp(x, n))


@pytest.mark.parametrize(
    "name, points",
    {
        "exp": [0, -np.inf, np.inf],
        "expm1": [0, -np.inf, 1e-40],
        "log": [0, 1, np.inf, -1],
        "log1p": [0, -1, 1e-40],
        "cos": [0, np.pi, 1e-40],
        "sin": [0, -0.0, np.pi / 2, 1e-40],
        "tan": [0, 1e-40],
        "cosh": [0, 1e-40],
        "sinh": [0, 1e-40],
        "tanh": [0, np.inf, -np.inf, 1e-40],
        "arccos": [1],
        "arcsin": [0, 1e-40],
        "arctan": [0, 1e-40],
        "arccosh": [1],
        "arcsinh": [0, 1e-40],
        "arctanh": [0, 1, 1e-40],
    }.items(),
)
def test_functions_at_their_exact_points(name, points):
    points = np.float32(points)
    assert_same(on_chip(getattr(jnp, name), points), getattr(np, name)(points.astype("f8")))


def _in_a_loop(a, b):
    # The quotient of one round is floored in the next.
    return lax.fori_loop(0, 100, lambda _, state: (a / b, jnp.floor(state[0])), (a, a))[1]


@pytest.mark.parametrize(
    "chain",
    [
        lambda a, b: jnp.floor(a / b + 1) - 1,
        lambda a, b: 2 - a / b,
        lambda a, b: 3 ** (a / b) - (a[0] + 1),
        lambda a, b: (a / b - 1 == 0).astype("f4"),
        lambda a, b: jnp.floor((a / b)[::-1].reshape(10, 100).T).ravel(),
        lambda a, b: jnp.floor((a / b)[:, None] @ a[:1, None]).ravel(),
        lambda a, b: jnp.floor(jnp.exp(a / b - 1)),
        lambda a, b: jax.jit(lambda q: q.astype("i4"))(jax.jit(jnp.divide)(a, b) + 0.0),
        lambda a, b: lax.cond(a[0] > 0, lambda: a / b, lambda: a),
        lambda a, b: lax.cond(a[0] > 0, jnp.floor, jnp.sin, a / b),
        lambda a, b: jnp.argsort(a / b) - a + 2,
        lambda a, b: lax.reduce_window(a / b, np.inf, lax.min, (3,), (1,), "SAME"),
        _in_a_loop,
    ],
)
def test_a_quotient_is_followed_to_where_it_shows(chain):
    assert_same(on_chip(chain, WHOLE, WHOLE), np.ones(1000))


@pytest.mark.parametrize("bins", [3, 7, 13, 37, 5000])
def test_evenly_spaced_points_and_histograms_are_numpys(bins):
    model = compiled(lambda ends: jnp.linspace(*ends, bins + 1), np.float32([0, 1]))
    for start, step in zip(*pairs([0, 1, -5, -bins, 1e-3], [1, 3, 23, 0.375, -7]), strict=True):
        ends = np.float32([start, start + step * bins])
        (got,) = model.run([ends]).values()
        expected = np.linspace(*ends.astype("f8"), bins + 1)
        exists = expected.astype("f4") == expected
        np.testing.assert_array_equal(got[exists], expected[exists])
        np.testing.assert_allclose(got, expected, rtol=2e-7, atol=1e-9 * bins)
    x = np.arange(1, 2 + 23 * min(bins, 37), dtype="f4")
    assert_same(on_chip(lambda x: jnp.histogram(x, min(bins, 37))[0], x), np.histogram(x, min(bins, 37))[0])


def test_the_sanitizer_sees_nothing_of_the_forms_that_are_not_chosen():
    x = np.float32([0, 1, 1e-40, 3e38])
    model = compiled(
        lambda x: (jnp.sqrt(x), x / (x + 2), jnp.cbrt(x), x**0.3, jnp.log2(x + 1), x ** x[::-1].clip(0, 1)), x
    )
    assert not model.check([x])


def test_what_only_feeds_a_sum_stays_cheap():
    def instructions(function):
        return compiled(function, WHOLE, WHOLE).run([WHOLE, WHOLE]).report["instructions"]

    assert instructions(lambda a, b: a / b + b) + 15 < instructions(lambda a, b: a / b * b)


@pytest.mark.parametrize(
    "function, places", [(np.log, 128), (np.sqrt, 8), (lambda x: x**-0.5, 2048), (lambda x: x[::-1] / x, 8)]
)
def test_the_cheap_forms_hold_over_the_whole_range(function, places):
    x = np.concatenate([np.abs(any_floats(12)), POWERS_OF_TWO, SPECIAL[:13]])
    traced = getattr(jnp, function.__name__, function)
    got = on_chip(lambda x, zeros: traced(x) + zeros, x, np.zeros_like(x))
    assert_near(got, function(x.astype("f8")), places)


@pytest.mark.parametrize("dtype", ["i8", "u8"])
def test_64_bit_conversions_round_once(dtype):
    rng = np.random.default_rng(13)
    # Halfway between two floats, and one to either side.
    ties = (rng.integers(1 << 24, 1 << 25, 10_000, dtype="u8") | 1) << rng.integers(0, 40, 10_000, dtype="u8")
    anywhere = rng.integers(0, 1 << 64, 10_000, dtype="u8") >> rng.integers(0, 64, 10_000, dtype="u8")
    n = np.concatenate([ties - 1, ties, ties + 1, anywhere, -anywhere, np.uint64([0, 1 << 63])]).view(dtype)
    with jax.enable_x64():
        assert_same(on_chip(lambda n: n.astype("f4"), n), n.astype("f4"))
        x = (n // 2).astype("f4")
        np.testing.assert_array_equal(on_chip(lambda x: x.astype(dtype), x), x.astype(dtype))


@pytest.mark.parametrize("auto_cast", ["none", "all"])
def test_a_mask_of_the_least_float_stays_finite(auto_cast):
    least = np.finfo("f4").min
    scores = np.random.default_rng(14).standard_normal((32, 32), dtype="f4")
    # The first row is masked whole.
    keep = np.tri(32, k=-1, dtype="f4")
    for masked, mask in [
        (lambda scores, keep: scores + (1 - keep) * least, keep),
        (lambda scores, keep: jnp.where(keep > 0, scores, least) * 0.3, keep),
        (lambda scores, mask: scores + mask, (1 - keep) * least),
    ]:
        got = on_chip(lambda *given, masked=masked: jax.nn.softmax(masked(*given)), scores, mask, auto_cast=auto_cast)
        np.testing.assert_allclose(got, jax.nn.softmax(masked(scores, mask)), atol=0.02)
    assert_same(on_chip(jnp.negative, SPECIAL[11:13], auto_cast=auto_cast), [-np.inf, np.nan])


def test_an_f64_constant_beyond_f32_is_refused():
    with jax.enable_x64(), pytest.raises(opentrn.UnsupportedError, match=r"1e300(.|\n)*test_exact_results.py"):
        compiled(lambda x: x * 1e300, np.ones(2))


def operation_on_chip(name, *operands):
    """JAX writes these operations only since 0.12."""
    kind = f"f32[{len(operands[0])}]"
    names = [f"x{n}" for n in range(len(operands))]
    parameters = "".join(f"{each} = {kind} parameter({n})\n" for n, each in enumerate(names))
    model = opentrn.compile(f"HloModule m\nENTRY e {{\n{parameters}ROOT y = {kind} {name}({', '.join(names)})\n}}")
    return model.run(list(operands))["output0"]


def test_the_operations_of_base_two():
    assert_same(operation_on_chip("exp2", EXPONENTS.astype("f4")), POWERS_OF_TWO)
    assert_same(operation_on_chip("log2", POWERS_OF_TWO), EXPONENTS)
    x = np.concatenate([SPECIAL, WHOLE / 7])
    for name in "exp2", "log2":
        assert_near(operation_on_chip(name, x), getattr(np, name)(x.astype("f8")), 6)


def test_a_fused_multiply_add_rounds_once():
    a, b, c = np.random.default_rng(0).standard_normal((3, 5000), "f4")
    product = a.astype("f8") * b
    assert_same(operation_on_chip("fma", a, b, -(a * b)), product - a * b)
    assert_same(operation_on_chip("fma", a, b, c), product + c)
    a, b, c = (each.ravel() for each in np.meshgrid(*[np.float32([0, -0.0, 1, -3, np.inf, -np.inf, np.nan])] * 3))
    assert_same(operation_on_chip("fma", a, b, c), a * b + c)


@pytest.mark.parametrize(("name", "dtype"), [("f32", np.float32), ("bf16", ml_dtypes.bfloat16)])
def test_the_product_of_an_fma_does_not_overflow_alone(name, dtype):
    some = np.float32([0, 1, 2, 3, 2.0**64, 1.5 * 2.0**127, np.inf, np.nan])
    operands = [each.ravel().astype(dtype) for each in np.meshgrid(*[np.concatenate([some, -some])] * 3)]
    shape = f"{name}[{operands[0].size}]"
    parameters = "".join(f"  p{n} = {shape} parameter({n})\n" for n in range(3))
    model = opentrn.compile(f"HloModule m\nENTRY e {{\n{parameters}  ROOT r = {shape} fma(p0, p1, p2)\n}}")
    (got,) = model.run([x.view(spec.dtype) for x, spec in zip(operands, model.inputs, strict=True)]).values()
    a, b, c = (x.astype("f8") for x in operands)
    assert_same(got.view(dtype), a * b + c)
