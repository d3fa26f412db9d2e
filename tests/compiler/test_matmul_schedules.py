"""Matmuls of each layout and type: NumPy's values, and modelled times near what the chip allows."""

import os

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import opentrn
import pytest
from harness import opentrn as command
from lowered import execute

BF16 = ml_dtypes.bfloat16
CHIPS = ["trn1", "trn2", "trn3"]
FP8 = [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e4m3, ml_dtypes.float8_e5m2, ml_dtypes.float8_e3m4]
spec = jax.ShapeDtypeStruct


@pytest.fixture
def compiled(tmp_path):
    def compile_for(function, *inputs, chip="trn2"):
        source, neff = tmp_path / "graph.hlo", tmp_path / "graph.neff"
        source.write_text(jax.jit(function).trace(*inputs).lower(lowering_platforms=("tpu",)).as_text(dialect="hlo"))
        command("compile", source, "--target", chip, "--output", neff)
        return opentrn.load(neff)

    return compile_for


def size_of(*arrays):
    return sum(array.size * array.dtype.itemsize for array in arrays)


def over_roofline(model, flops, *arrays):
    profile = model.profile()
    least = max(flops / profile["peak_flops_per_ns"], size_of(*arrays) / profile["peak_hbm_bytes_per_ns"])
    return profile["total_ns"] / least


@pytest.mark.parametrize("layout", ["mk,kn", "mk,nk", "km,kn", "km,nk"])
def test_a_large_matmul_keeps_the_tensor_engine_busy_in_any_layout(compiled, layout):
    sizes = {"m": 1280, "k": 2560, "n": 3000}
    x, w = (spec([sizes[letter] for letter in letters], BF16) for letters in layout.split(","))
    model = compiled(lambda x, w: jnp.einsum(f"{layout}->mn", x, w), x, w)
    assert over_roofline(model, 2 * 1280 * 2560 * 3000, x, w) < 1.15


@pytest.mark.parametrize("tokens", [1, 24])
@pytest.mark.parametrize("layout", ["kn", "nk"])
@pytest.mark.parametrize(
    ("dtype", "most"), [(BF16, 1.2), (np.float32, 1.5), (np.int8, 1.75), (ml_dtypes.float8_e4m3, 1.65)]
)
def test_weights_stream_once_for_a_few_tokens(compiled, dtype, most, layout, tokens):
    is_quantised = np.dtype(dtype).itemsize == 1
    x = spec((tokens, 8192), BF16 if is_quantised else dtype)
    w, scale = spec((8192, 8192), dtype), spec((1, 8192) if layout == "kn" else (8192, 1), x.dtype)

    def linear(x, w, scale):
        return jnp.einsum(f"mk,{layout}->mn", x, w.astype(x.dtype) * scale if is_quantised else w)

    model = compiled(linear, x, w, scale)
    assert over_roofline(model, 0, x, w) < most
    assert model.profile()["hbm_written_bytes"] < size_of(w) / 32


def test_an_mlp_that_fits_reads_each_array_once_and_writes_only_its_result(compiled):
    arrays = [spec(shape, BF16) for shape in [(512, 2048), (2048, 3072), (2048, 3072), (3072, 2048)]]
    profile = compiled(lambda x, gate, up, down: (jax.nn.silu(x @ gate) * (x @ up)) @ down, *arrays).profile()
    assert profile["hbm_read_bytes"] == size_of(*arrays)
    assert profile["hbm_written_bytes"] == size_of(arrays[0])


def test_layers_in_a_scan_widen_their_weights_on_the_way(compiled):
    rng = np.random.default_rng(0)
    x, w = rng.integers(-1, 2, (3, 256)).astype(BF16), rng.integers(-128, 128, (80, 256, 256), np.int8)

    def layers(x, w):
        return jax.lax.scan(lambda x, w: (jnp.sign(x @ w.astype(BF16)), None), x, w)[0]

    model = compiled(layers, x, w)
    expected = x.astype(int)
    for each in w:
        expected = np.sign(expected @ each)
    np.testing.assert_array_equal(execute(model, [x, w], [x], check=True)[0], expected.astype(BF16))
    assert model.profile()["hbm_written_bytes"] < size_of(w) / 4


@pytest.mark.filterwarnings(r"ignore:warning\[nan\]")
@pytest.mark.parametrize("number", range(len(FP8)))
def test_every_fp8_code_is_its_own_number_and_reaches_only_its_own_results(compiled, number):
    codes = np.zeros((256, 128), np.uint8)
    codes[np.arange(256), np.arange(256) % 128] = np.arange(256)
    w, x = codes.view(FP8[number]), np.ones((40, 128), BF16)
    with np.errstate(invalid="ignore"):
        expected = np.broadcast_to(w.astype(np.float32).sum(1), (40, 256))
    for chip in CHIPS if os.environ.get("OPENTRN_EVERY") or number < 2 else ["trn2"]:
        model = compiled(lambda x, w: jnp.dot(x, w.astype(BF16).T, preferred_element_type=np.float32), x, w, chip=chip)
        np.testing.assert_array_equal(execute(model, [x, w], [expected])[0], expected, chip)


@pytest.mark.parametrize(("dtype", "tokens"), [(np.int8, 1024), (FP8[0], 1024), (FP8[1], 1024), (FP8[0], 2)])
def test_fused_attention_reads_narrow_keys_and_values_as_numbers(compiled, dtype, tokens):
    rng = np.random.default_rng(0)
    q = (rng.standard_normal((4, tokens, 64)) / 32).astype(BF16)
    k, v = ((3 * rng.standard_normal((4, 2048, 64))).astype(dtype) for _ in range(2))

    def attention(q, k, v):
        scores = jnp.einsum("htd,hsd->hts", q, k.astype(BF16), preferred_element_type=np.float32)
        return jnp.einsum("hts,hsd->htd", jax.nn.softmax(scores).astype(BF16), v.astype(BF16))

    model = compiled(attention, q, k, v)
    scores = np.exp(q.astype(np.float32) @ k.astype(np.float32).mT)
    expected = scores / scores.sum(-1, keepdims=True) @ v.astype(np.float32)
    np.testing.assert_allclose(execute(model, [q, k, v], [q])[0].astype(np.float32), expected, atol=0.01)
    assert model.profile()["hbm_written_bytes"] < size_of(q, k, v)


def test_two_matmuls_read_the_same_bytes_as_different_types(compiled):
    def products(x, w):
        pairs = [(x, w), (x + 1, jax.lax.bitcast_convert_type(w, ml_dtypes.float8_e4m3fn))]
        return [jnp.dot(a, b.astype(BF16), preferred_element_type=np.float32) for a, b in pairs]

    # As fp8, these bytes are eighths from 1 to 15, so each sum is exact.
    rng = np.random.default_rng(0)
    x, w = rng.integers(-2, 3, (8, 128)).astype(BF16), rng.integers(56, 88, (128, 128)).astype("u1")
    results = execute(compiled(products, x, w), [x, w], jax.eval_shape(products, x, w))
    for ours, theirs in zip(results, jax.jit(products)(x, w), strict=True):
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize(("dtype", "tokens"), [(np.int8, 3), (FP8[2], 3), (np.int8, 200)])
def test_a_sum_of_quantised_weights_overflows_no_sooner_than_the_scaled_one(compiled, dtype, tokens):
    def linear(x, w, scale):
        return x @ (w.astype(np.float32) * scale)

    rng = np.random.default_rng(0)
    x = rng.uniform(1, 2, (tokens, 256)).astype(np.float32) * np.resize(np.float32([1e36, 1, 1e-33]), (tokens, 1))
    inputs = [x, rng.integers(1, 127, (256, 130)).astype(dtype), rng.uniform(1e-4, 1e-3, 130).astype(np.float32)]
    expected = np.asarray(jax.jit(linear)(*inputs))
    assert np.isfinite(expected).all()
    np.testing.assert_allclose(execute(compiled(linear, *inputs), inputs, [expected])[0], expected, 1e-5)
