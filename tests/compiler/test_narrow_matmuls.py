"""Matmuls of fp8 and in the MX formats, on the instructions that the chips have for them, against NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import opentrn
import pytest
from harness import opentrn as command
from jax import lax
from ml_dtypes import bfloat16, float4_e2m1fn, float8_e4m3, float8_e4m3fn, float8_e5m2, float8_e8m0fnu

pytestmark = pytest.mark.filterwarnings("ignore::opentrn.PortabilityWarning")


def values(dtype, *shape):
    return (2 * np.random.default_rng(shape).standard_normal(shape)).astype(dtype)


def scales(*shape):
    return np.exp2(np.random.default_rng(shape).integers(-3, 4, shape)).astype(float8_e8m0fnu)


def compiled(function, arguments, target="trn3", lnc=1):
    return opentrn.compile(jax.jit(function).lower(*arguments).as_text(dialect="hlo"), target=target, lnc=lnc)


def opcodes(model):
    return {row["opcode"] for row in model.profile()["classes"]}


def result(model, arguments):
    given = zip(model.inputs, arguments, strict=True)
    return model.run({spec.name: x.view(spec.dtype) for spec, x in given})["output0"].astype(np.float32)


def scaled(x, scale, axis):
    return x.astype(np.float32) * np.repeat(scale.astype(np.float32), x.shape[axis] // scale.shape[axis], axis)


def assert_near(got, left, right, unit):
    """Each sum of two products is rounded to 11 bits."""
    assert np.all(np.abs(got - left @ right) <= 2**-10 * (np.abs(left) @ np.abs(right)) + unit * np.abs(got))


@pytest.mark.parametrize("seed", [None, 0, 1])
@pytest.mark.parametrize(
    ("formats", "sizes", "is_transposed", "wide"),
    [
        ((float8_e4m3fn, float8_e4m3fn), (1, 130, 2720, 600), False, np.float32),
        ((float8_e5m2, float8_e4m3fn), (3, 1, 96, 7), True, bfloat16),
        ((float8_e4m3fn, float4_e2m1fn), (1, 33, 1024, 140), True, np.float32),
        ((float4_e2m1fn, float4_e2m1fn), (2, 6, 640, 33), False, np.float32),
    ],
)
def test_scaled_dot(formats, sizes, is_transposed, wide, seed, monkeypatch):
    monkeypatch.setenv("OPENTRN_CHECK", "1")
    if seed is not None:
        monkeypatch.setenv("NEURON_CC_FLAGS", f"--internal-split-seed={seed}")
    batch, rows, depth, columns = sizes
    a, a_scales = values(formats[0], batch, rows, depth), scales(batch, rows, depth // 32)
    b, b_scales = values(formats[1], batch, depth, columns), scales(batch, depth // 32, columns)
    arguments = [a, a_scales, *(x.swapaxes(1, 2).copy() if is_transposed else x for x in (b, b_scales))]
    dimensions = (((2,), (1 + is_transposed,)), ((0,), (0,)))

    def product(a, a_scales, b, b_scales):
        return lax.scaled_dot(
            a, b, lhs_scale=a_scales, rhs_scale=b_scales, dimension_numbers=dimensions, preferred_element_type=wide
        )

    model = compiled(product, arguments, lnc=1 if seed is None else 2)
    assert "matmul_mx" in opcodes(model)
    assert_near(result(model, arguments), scaled(a, a_scales, 2), scaled(b, b_scales, 1), 2**-8 * (wide == bfloat16))


@pytest.mark.parametrize(("block", "is_microscaled"), [(32, True), (128, True), (16, False)])
def test_weights_that_are_scaled_by_hand(block, is_microscaled):
    x, w, w_scales = values(float8_e4m3fn, 5, 256), values(float8_e5m2, 40, 256), scales(40, 256 // block)

    def linear(x, w, w_scales):
        blocks = w.reshape(40, -1, block).astype(jnp.float32) * w_scales.astype(jnp.float32)[..., None]
        return jnp.einsum("md,nd->mn", x.astype(jnp.float32), blocks.reshape(40, 256))

    model = compiled(linear, [x, w, w_scales])
    assert ("matmul_mx" in opcodes(model)) == is_microscaled
    assert_near(result(model, [x, w, w_scales]), x.astype(np.float32), scaled(w, w_scales, 1).T, 0)


def spec(dtype, *shape):
    return jax.ShapeDtypeStruct(shape, dtype)


def test_mx_is_nearly_three_times_as_fast_as_bf16():
    def product(a, b, a_scales, b_scales):
        return lax.scaled_dot(a, b, lhs_scale=a_scales, rhs_scale=b_scales, preferred_element_type=bfloat16)

    operands = [spec(float8_e4m3fn, 2048, 2048)] * 2 + [spec(float8_e8m0fnu, 2048, 64), spec(float8_e8m0fnu, 64, 2048)]
    wide = compiled(jnp.dot, [spec(bfloat16, 2048, 2048)] * 2).profile().total_ns
    assert compiled(product, operands).profile().total_ns < wide / 2.5


@pytest.mark.parametrize(
    ("target", "formats", "is_doubled"),
    [
        ("trn1", (float8_e5m2, float8_e5m2), False),
        ("trn2", (float8_e4m3, float8_e5m2), True),
        ("trn2", (float8_e4m3fn, float8_e4m3fn), False),
        ("trn3", (float8_e4m3fn, float8_e4m3fn), True),
    ],
)
@pytest.mark.parametrize("is_made", [False, True], ids=["given", "made in the graph"])
def test_fp8_goes_two_rows_at_once_where_the_chip_can(target, formats, is_doubled, is_made, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENTRN_CHECK", "1")
    a, b = values(formats[0], 256, 1100), values(formats[1], 1100, 560)
    arguments = [a.astype(np.float32) if is_made else a, b]
    model = compiled(
        lambda a, b: lax.dot(a.astype(formats[0]), b, preferred_element_type=np.float32), arguments, target
    )
    assert_near(result(model, arguments), a.astype(np.float32), b.astype(np.float32), 0)
    model.save(tmp_path / "dot.neff")
    assert ("perf=double_row" in command("disasm", tmp_path / "dot.neff").stdout) == is_doubled


@pytest.mark.parametrize(("target", "dtype"), [("trn2", float8_e4m3), ("trn3", float8_e4m3fn)])
def test_fp8_is_much_faster_than_bf16(target, dtype):
    def product(a, b):
        return jnp.dot(a, b, preferred_element_type=bfloat16)

    wide, narrow = (compiled(product, [spec(each, 2048, 2048)] * 2, target).profile() for each in (bfloat16, dtype))
    assert narrow.total_ns < 0.7 * wide.total_ns


@pytest.mark.parametrize(
    ("left_scale", "right_scale", "magnitude"),
    [(2e19, 3e19, 2**-14), (1e-23, 3e-24, 2**13), (1e34, 1e-34, 2**10), (1e-35, 1e36, 2**-14), (0.01, 0.3, 1)],
)
@pytest.mark.parametrize("shapes", [[(4, 1), (1, 8)], [(), ()]])
def test_two_scales_may_be_extreme_where_the_scaled_sum_is_not(shapes, left_scale, right_scale, magnitude):
    left, right = (
        (magnitude * np.sign(values(np.float32, *shape))).astype(float8_e5m2) for shape in [(4, 64), (64, 8)]
    )
    arguments = [left, np.full(shapes[0], left_scale, np.float32), right, np.full(shapes[1], right_scale, np.float32)]
    model = compiled(lambda a, s, b, t: (a.astype(s.dtype) * s) @ (b.astype(t.dtype) * t), arguments, "trn2")
    expected = left.astype("f8") @ right.astype("f8") * left_scale * right_scale
    np.testing.assert_allclose(result(model, arguments), expected, rtol=1e-6)
