"""The engines' arithmetic where chips were measured or the SDK documents it. docs/numerics.md names the sources."""

import os
import subprocess
import sys

import nki
import nki.isa as nisa
import nki.language as nl
import numpy as np
import opentrn
import pytest
from ml_dtypes import bfloat16, float8_e4m3, float8_e4m3fn
from nki_bench import into, on_tiles, to_hbm

RANDOM = np.random.default_rng(5)
pytestmark = pytest.mark.filterwarnings(r"ignore:warning\[nan\]")
CHIPS = ["trn1", "trn2", "trn3"]
EXACT = {nl.rsqrt: lambda x: x**-0.5, nl.sqrt: np.sqrt, nl.log: np.log, nl.reciprocal: np.reciprocal}
EXACT |= {nl.exp: np.exp, nl.sin: np.sin, nl.arctan: np.arctan}


def activated(op, x):
    return on_tiles(lambda x: into(x.shape, nl.float32, nisa.activation, op, x), np.atleast_2d(np.float32(x)))


def ulps(actual, expected):
    return (abs(actual - expected) / np.spacing(abs(expected).astype("f4"))).max()


def test_only_the_scalar_engine_fuses_and_flushes():
    def body(x, scale, bias):
        on_scalar = into(x.shape, nl.float32, nisa.activation, nl.copy, x, bias, scale)
        return on_scalar, into(x.shape, nl.float32, nisa.tensor_scalar, x, nl.multiply, scale, False, nl.add, bias)

    x, scale = RANDOM.uniform(1, 1.01, (128, 77)).astype("f4"), RANDOM.uniform(1, 2, (128, 1)).astype("f4")
    on_scalar, on_vector = on_tiles(body, x, scale, -scale)
    np.testing.assert_array_equal(on_scalar, (x.astype("f8") * scale - scale).astype("f4"))
    np.testing.assert_array_equal(on_vector, x * scale - scale)
    x, scale = x * np.float32(2**-70), scale * np.float32(2**-70)
    on_scalar, on_vector = on_tiles(body, x, scale, 0 * scale)
    assert not on_scalar.any()
    np.testing.assert_array_equal(on_vector, x * scale)


def test_a_scaled_softmax_of_a_masked_row_is_finite():
    """A maximum of rounded products must cancel them, though the scalar engine would not round them."""
    graph = """HloModule m
    ENTRY main {
      x = f32[128,64] parameter(0)
      largest = f32[128] parameter(1)
      scale = f32[] constant(0.3)
      scales = f32[128,64] broadcast(scale), dimensions={}
      scaled = f32[128,64] multiply(x, scales)
      spread = f32[128,64] broadcast(largest), dimensions={0}
      shifted = f32[128,64] subtract(scaled, spread)
      ROOT y = f32[128,64] exponential(shifted)
    }"""
    x = np.repeat(RANDOM.uniform(-3e38, -1e30, (128, 1)).astype("f4"), 64, axis=1)
    (y,) = opentrn.compile(graph.encode()).run([x, x[:, 0] * np.float32(0.3)]).values()
    assert (y == 1).all()


@pytest.mark.parametrize(
    ("op", "low", "high", "worst_on_trn2"),
    [
        (nl.rsqrt, -87, -64, 349157),
        (nl.rsqrt, -64, -52, 10904),
        (nl.rsqrt, -52, -32, 10860),
        (nl.rsqrt, -32, 32, 7),
        (nl.rsqrt, 32, 52, 1044),
        (nl.rsqrt, 52, 80, 21408),
        (nl.rsqrt, 80, 97, 32878),
        (nl.sqrt, -116, 118, 65520),
        # These two were given as relative errors, of which an ulp is at most 2**-23.
        (nl.sqrt, -84, -52, 2.2e-5 * 2**23),
        (nl.sqrt, -52, 52, 8.4e-7 * 2**23),
        (nl.log, -64, 64, 396),
        (nl.reciprocal, -42, 42, 122),
        (nl.exp, -20, 6.44, 21.7),
    ],
)
def test_activations_are_nearly_as_exact_as_the_chips_or_better(op, low, high, worst_on_trn2):
    x = (2.0 ** RANDOM.uniform(low, high, (128, 2048))).astype("f4")
    x[0, :2] = 2.0**low, 2.0**high
    x[1::2] *= -1 if op in (nl.exp, nl.reciprocal) else 1
    error = ulps(activated(op, x), EXACT[op](x.astype("f8")))
    print(f"{op.__name__} from 2^{low} to 2^{high}: {error:.0f} ulp")
    assert error <= 1.5 * worst_on_trn2


@pytest.mark.parametrize(
    ("op", "least", "most"),
    [
        (nl.log, 2.0**-64, 2.0**64),
        (nl.sqrt, 2.0**-116, 2.0**118),
        (nl.rsqrt, 2.0**-87, 2.0**97),
        (nl.arctan, -np.pi / 2, np.pi / 2),
    ],
)
def test_an_activation_outside_its_valid_range_is_nan(op, least, most):
    ends = np.float32([least, most])
    np.testing.assert_allclose(activated(op, ends)[0], EXACT[op](ends.astype("f8")), rtol=0.03)
    just_outside = np.nextafter(ends, np.float32([-np.inf, np.inf]))
    assert np.isnan(activated(op, [*just_outside, 3e38, -2, 1e-40 if least > 0 else 100])).all()


def test_sine_and_reciprocal_outside_their_ranges_are_as_documented():
    np.testing.assert_allclose(activated(nl.sin, [9, -9])[0], [27.65, -27.65], atol=0.01)
    x = np.float32([[2.0**-43, -1e-40, 2.0**43, -3e38, 0, np.inf]])
    for result in (activated(nl.reciprocal, x), on_tiles(nl.reciprocal, x)):
        np.testing.assert_array_equal(result[0], np.float32([1e7, -1e7, 0, 0, 3.3895314e38, 0]))


def any_floats(*shape):
    return RANDOM.integers(0, 2**32, shape, np.uint32).view("f4")


@pytest.mark.parametrize(
    ("name", "exact", "tolerance"), [("log", np.log, 1e-4), ("sqrt", np.sqrt, 2e-3), ("rsqrt", EXACT[nl.rsqrt], 2e-3)]
)
def test_graphs_have_no_valid_range(name, exact, tolerance):
    x = (2.0 ** RANDOM.uniform(-126, 127.9, 4096)).astype("f4")
    graph = f"HloModule m\nENTRY main {{\n x = f32[4096] parameter(0)\n ROOT y = f32[4096] {name}(x)\n}}"
    (y,) = opentrn.compile(graph.encode()).run([x]).values()
    np.testing.assert_allclose(y, exact(x.astype("f8")), rtol=tolerance)


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("target", CHIPS)
def test_the_languages_functions_take_any_float(target):
    x = np.concatenate([any_floats(100, 300), RANDOM.uniform(-50, 50, (100, 33)).astype("f4")], axis=1)
    x[0, :6] = 0, np.inf, -np.inf, np.pi, -np.pi, np.finfo("f4").max
    sine, cosine, root = on_tiles(lambda x: (nl.sin(x), nl.cos(x), nl.rsqrt(x)), x, target=target)
    x = x.astype("f8")
    np.testing.assert_allclose(sine, np.sin(x), atol=6e-7, rtol=0)
    np.testing.assert_allclose(cosine, np.cos(x), atol=6e-7, rtol=0)
    np.testing.assert_allclose(sine[abs(x) < 3], np.sin(x[abs(x) < 3]), rtol=1e-6, atol=1e-44)
    np.testing.assert_allclose(root[x > 0], x[x > 0] ** -0.5, rtol=1.5e-7)


def test_a_sine_of_part_of_a_narrow_tile():
    x = RANDOM.uniform(-1e4, 1e4, (96, 4, 6)).astype(bfloat16)
    result = on_tiles(lambda x: nl.sin(x[64:, :, ::2], nl.float32), x)
    np.testing.assert_allclose(result, np.sin(x[64:, :, ::2].astype("f8")), atol=6e-7)


def test_rsqrt_of_psum_is_an_error():
    with pytest.raises(opentrn.Error, match="nisa.activation with nl.rsqrt"):
        on_tiles(lambda x: nl.rsqrt(into(x.shape, x.dtype, nisa.tensor_copy, x, buffer=nl.psum)), np.ones((4, 4), "f4"))


@pytest.mark.parametrize("target", CHIPS)
@pytest.mark.parametrize("dtype", [np.int32, np.uint32])
def test_two_tiles_of_words_are_exact(target, dtype):
    a = any_floats(128, 64).view(dtype)
    b = np.concatenate(
        [any_floats(128, 32).view(dtype), a[:, 32:] + RANDOM.integers(-2, 3, (128, 32)).astype(dtype)], 1
    )
    a[0, :2], b[0, :2] = (np.iinfo(dtype).min, np.iinfo(dtype).max), (np.iinfo(dtype).max, np.iinfo(dtype).min)
    names = "add subtract multiply maximum minimum equal not_equal less less_equal greater greater_equal".split()
    results = on_tiles(lambda a, b: tuple(getattr(nl, name)(a, b) for name in names), a, b, target=target)
    for name, result in zip(names, results, strict=True):
        np.testing.assert_array_equal(result, getattr(np, name)(a, b), name)


@pytest.mark.parametrize("target", CHIPS)
def test_a_scalar_goes_through_fp32_except_in_address_arithmetic(target):
    def body(x):
        def computed(x, dtype, *steps, **options):
            return into(x.shape, dtype, nisa.tensor_scalar, x, *steps, **options)

        unsigned = x.view(nl.uint32)
        return (
            nl.add(x, 1),
            computed(unsigned, nl.uint32, nl.multiply, 3),
            computed(x, nl.int32, nl.multiply, 3, engine=nisa.engine.vector),
            computed(x, nl.int32, nl.multiply, 3, False, nl.add, -7),
            computed(unsigned, nl.uint8, nl.subtract, 2**28 + 3, False, nl.less, 2**24 + 1),
        )

    x = np.int32([[2**28 + 1, 2**28 + 3, 2**28 + 2**24 + 3, 2**28 + 2**24 + 4]])
    added, unsigned, on_vector, scaled, in_range = on_tiles(body, x, target=target)
    np.testing.assert_array_equal(added, x.astype("f4") + 1)
    np.testing.assert_array_equal(unsigned, x.astype("f4") * 3)
    np.testing.assert_array_equal(on_vector, x.astype("f4") * 3)
    np.testing.assert_array_equal(scaled, x * 3 - 7)
    assert in_range.tolist() == [[0, 1, 1, 0]]


@pytest.mark.filterwarnings("ignore:invalid value", "ignore:overflow")
@pytest.mark.parametrize(("target", "dtype"), [("trn2", float8_e4m3), ("trn3", float8_e4m3), ("trn3", float8_e4m3fn)])
def test_each_e4m3_type_has_its_own_values(target, dtype):
    codes = np.arange(256, dtype=np.uint8).view(dtype).reshape(2, 128)
    wide = np.float32([[1, 240, 247, 256, 448, -300]])
    widened, narrowed = on_tiles(lambda a, b: (nl.copy(a, nl.float32), nl.copy(b, a.dtype)), codes, wide, target=target)
    np.testing.assert_array_equal(widened, codes.astype("f4"))
    np.testing.assert_array_equal(narrowed.astype("f4"), wide.astype(dtype).astype("f4"))
    loaded = nki.jit(lambda x: to_hbm(nl.load(x, nl.float32)), platform_target=target)(codes)
    np.testing.assert_array_equal(loaded, codes.astype("f4"))


@pytest.mark.parametrize(
    "body", [lambda x: nl.copy(x, nl.float8_e4m3fn), lambda x: nl.add(nl.copy(x, nl.float32), 1.0, nl.float8_e4m3fn)]
)
def test_a_kernel_cannot_mix_the_e4m3_types(body):
    with pytest.raises(opentrn.Error, match="(?s)test_chip_arithmetic.py.*NCC_EOCP001"):
        on_tiles(body, np.ones((4, 4), float8_e4m3), target="trn3")


def test_a_graph_takes_the_e4m3_type_of_its_kernels():
    script = """
import jax, nki, nki.language as nl, numpy as np, pytest
from nki_bench import to_hbm

def through(dtype):
    return nki.jit(lambda x: to_hbm(nl.copy(nl.copy(nl.load(x), dtype), nl.float32)))

legacy, ocp, x = through(nl.float8_e4m3), through(nl.float8_e4m3fn), np.float32([[1, 128]])
assert jax.jit(lambda x: legacy(2 * x))(x).tolist() == [[2, np.inf]]
assert jax.jit(lambda x: ocp(2 * x))(x).tolist() == [[2, 256]]
with pytest.raises(Exception, match="NCC_EOCP001"):
    jax.jit(lambda x: legacy(x) + ocp(x))(x)
"""
    environment = os.environ | {"JAX_PLATFORMS": "neuron", "OPENTRN_TARGET": "trn3"}
    subprocess.run([sys.executable, "-c", script], env=environment, cwd=os.path.dirname(__file__), check=True)


def test_an_infinite_e4m3_is_no_number_to_torch():
    torch = pytest.importorskip("torch", reason="PyTorch is not installed")
    result = nki.jit(lambda x: to_hbm(nl.copy(nl.load(x), nl.float8_e4m3)))(torch.tensor([[240.0, 1000.0]]))
    np.testing.assert_array_equal(result.float(), [[240, np.nan]])
