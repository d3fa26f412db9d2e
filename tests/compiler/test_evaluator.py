"""The HLO readers, printer and reference evaluator against XLA's CPU back end."""

import itertools
import json
import subprocess

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from harness import ROOT
from jax import lax
from jaxlib import _hlo, _jax

RNG = np.random.default_rng(0)
INTEGERS = [np.int8, np.uint16, np.int32, np.uint32, np.int64, np.uint64]
FLOATS = [np.float32, np.float64, np.float16, ml_dtypes.bfloat16]
FP8 = [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e4m3, ml_dtypes.float8_e5m2, ml_dtypes.float8_e3m4]


@pytest.fixture(autouse=True)
def wide_types():
    with jax.enable_x64():
        yield


@pytest.fixture(scope="module")
def evaluate(tmp_path_factory):
    """From a file's bytes and inputs to the outputs' bytes and our printing of the module."""
    build = ["cargo", "build", "--release", "--workspace", "--example", "evaluate", "--message-format=json"]
    messages = subprocess.run(build, cwd=ROOT, check=True, capture_output=True, text=True).stdout.splitlines()
    (program,) = [path for line in messages if (path := json.loads(line).get("executable"))]
    file = tmp_path_factory.mktemp("hlo") / "module"

    def run(module, inputs):
        file.write_bytes(module)
        file.with_suffix(".in").write_bytes(b"".join(x.tobytes() for x in inputs))
        answer = subprocess.run([program], input=str(file), check=True, capture_output=True, text=True).stdout
        assert answer.strip() == "ok"
        return file.with_suffix(".out").read_bytes(), file.with_suffix(".printed").read_text()

    return run


def check(evaluate, function, *inputs):
    lowered = jax.jit(function, keep_unused=True).lower(*inputs)
    proto = _jax.mlir.mlir_module_to_xla_computation(lowered.as_text(), use_tuple_args=False, return_tuple=False)
    data, printed = evaluate(proto.as_serialized_hlo_module_proto(), inputs)
    reparsed = _hlo.hlo_module_from_text(printed).as_serialized_hlo_module_proto()
    for form in (proto.as_hlo_text(True).encode(), printed.encode(), reparsed):
        assert evaluate(form, inputs)[0] == data
    for n, want in enumerate(map(np.asarray, jax.tree.leaves(lowered.compile()(*inputs)))):
        got, data = np.frombuffer(data[: want.nbytes], want.dtype).reshape(want.shape), data[want.nbytes :]
        if want.dtype.kind in "biu":
            np.testing.assert_array_equal(got, want, f"output {n}")
        else:
            tolerance = {1: 0, 2: 1e-2}.get(want.dtype.itemsize, 2e-5)
            np.testing.assert_allclose(
                got.astype(float), want.astype(float), tolerance, tolerance, err_msg=f"output {n}"
            )
    assert not data


def extremes(dtype):
    if dtype in INTEGERS:
        limits = np.iinfo(dtype)
        return np.array(
            [n % 2**64 for n in (0, 1, -1, 2, 7, -7, 31, 32, 64, limits.min, limits.max)], np.uint64
        ).astype(dtype)
    with np.errstate(over="ignore"):
        values = np.array([0, 0.3, 0.5, 1, 1.5, 2.5, 3, 13.7, 300, 14336, 3e9, 1e19, np.inf, np.nan]).astype(dtype)
    return np.concatenate([values, -values])


def pairs(dtype):
    return [np.ascontiguousarray(x) for x in np.meshgrid(extremes(dtype), extremes(dtype))]


def normal(*shape):
    return RNG.standard_normal(shape, np.float32)


COMMON = [lax.add, lax.sub, lax.mul, lax.div, lax.rem, lax.max, lax.min, lax.eq, lax.ne, lax.lt, lax.le, lax.gt, lax.ge]


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integer_arithmetic(evaluate, dtype):
    binary = [*COMMON, lax.bitwise_and, lax.bitwise_or, lax.bitwise_xor]
    binary += [lax.shift_left, lax.shift_right_logical, lax.shift_right_arithmetic]
    unary = [lax.neg, lax.sign, lax.bitwise_not, lax.population_count, lax.clz, jnp.abs]
    check(evaluate, lambda x, y: [f(x, y) for f in binary] + [f(x) for f in unary], *pairs(dtype))


@pytest.mark.parametrize("dtype", FLOATS)
def test_float_arithmetic(evaluate, dtype):
    unary = [lax.abs, lax.neg, lax.sign, lax.floor, lax.ceil, lax.round, jnp.rint, lax.is_finite, lax.sqrt, lax.rsqrt]
    unary += [lax.cbrt, lax.exp, lax.expm1, lax.log, lax.log1p, lax.tanh, lax.erf, lax.sin, lax.cos, lax.tan]
    unary += [lambda x: lax.reduce_precision(x, 4, 3), lambda x: lax.clamp(dtype(-1), x, dtype(2))]
    check(
        evaluate, lambda x, y: [f(x, y) for f in (*COMMON, lax.pow, lax.atan2)] + [f(x) for f in unary], *pairs(dtype)
    )


@pytest.mark.parametrize("dtype", INTEGERS + FLOATS + FP8)
def test_conversions(evaluate, dtype):
    check(evaluate, lambda x: [x.astype(to) for to in (bool, *INTEGERS, *FLOATS, *FP8)], extremes(dtype))


def movement(x, i):
    return [
        x.transpose(2, 0, 1)[::2, ::-1],
        lax.pad(x, np.float32(7), [(-1, 2, 0), (1, -3, 2), (0, 0, 1)]),
        jnp.concatenate([x, x[:, :0], x[:, 1:]], 1),
        lax.dynamic_slice(x, i[:3], (2, 3, 1), allow_negative_indices=False),
        lax.dynamic_update_slice(x, -x[:2, :2], i[2:], allow_negative_indices=False),
        lax.bitcast_convert_type(lax.bitcast_convert_type(x, np.uint8)[..., 1:3], np.int16),
        x + np.arange(x.size, dtype=np.float32).reshape(x.shape),
        lax.broadcasted_iota(jnp.bfloat16, (2, 300), 1),
    ]


def indexing(x, i):
    windows = lax.ScatterDimensionNumbers((1, 2), (2,), (0, 1))
    vectors = jnp.stack([i, i[::-1]], 1)
    return [
        lax.gather(x, vectors, lax.GatherDimensionNumbers((0, 2), (0,), (2, 0)), (1, 3, 2), mode="promise_in_bounds"),
        jax.vmap(lambda row, at: row.at[at].get(mode="clip"))(x, i[:4]),
        jax.vmap(lambda row, at: row.at[at].mul(3))(x, i[:4]),
        lax.scatter_add(x, vectors, jnp.ones((5, 2, 2), np.float32), windows),
        x.at[:, i].max(x),
    ]


def reductions(x, _):
    def pool(v):
        return lax.reduce_window(v, -np.inf, lax.max, (2, 3, 1), (1, 2, 1), ((1, 0), (1, 1), (0, 0)))

    ties = jnp.round(x)
    return [
        x.sum((0, 2)),
        x[:0].prod(0),
        ties.argmax(1),
        jnp.cumsum(x, 1),
        lax.reduce_window(
            x, np.float32(0), lax.add, (2, 2, 3), (1, 2, 1), ((0, 1), (2, 0), (1, 1)), (1, 2, 3), (2, 1, 2)
        ),
        jax.grad(lambda v: (pool(v) ** 2).sum())(ties),
        jax.jvp(pool, (ties,), (x,)),
        jnp.argsort(ties.at[0, 0].set(np.nan), 1),
        lax.top_k(ties, 4),
    ]


def products(x, i):
    def convolve(v, w, groups):
        return lax.conv_general_dilated(v, w, (2,), ((-1, 3),), (2,), (2,), ("NCW", "OWI", "WNC"), groups)

    kernel = jnp.sin(x.reshape(20, 2, 3)[:10, :, :1])
    return [
        jnp.einsum("abc,adc->bda", x, x),
        jnp.dot(i * 100_000, i * 100_000),
        jnp.dot(x[0].astype(jnp.bfloat16), x[1].T.astype(jnp.bfloat16), preferred_element_type=np.float32),
        jax.value_and_grad(lambda v, w: jnp.tanh(convolve(v, w, 5)).sum(), (0, 1))(x, kernel),
        lax.conv(x[None], x[None, :, :2, :3], (1, 2), "SAME"),
    ]


def control(x, i):
    return [
        lax.while_loop(lambda s: s[0].max() > 0.01, lambda s: (s[0] / 2, s[1] + 1), (x, i)),
        [lax.switch(n, [jnp.sin, jnp.cos, jnp.exp], x) for n in i],
        lax.scan(lambda h, row: (h / 2 + row, h), x[0], x),
        jax.random.bits(jax.random.key(i[0]), (3, 5), np.uint32),
    ]


@pytest.mark.parametrize("function", [movement, indexing, reductions, products, control])
def test_structured_operations(evaluate, function):
    check(evaluate, function, normal(4, 5, 6), np.array([1, -2, 9, 1, 3], np.int32))


def test_random_bits(evaluate):
    algorithms = [lax.RandomAlgorithm.RNG_THREE_FRY, lax.RandomAlgorithm.RNG_PHILOX]
    cases = list(itertools.product(algorithms, [((), "u4"), ((3, 5, 5), "u4"), ((3, 4), "u1"), ((3,), "u8")]))
    check(
        evaluate,
        lambda key: [lax.rng_bit_generator(key, *kind, a) for a, kind in cases],
        np.array([5, 2**64 - 2], "u8"),
    )


def test_the_optimised_text_with_fusions_and_bitcasts(evaluate):
    x = normal(6, 5, 4)
    compiled = jax.jit(lambda v: jnp.tanh(v.transpose(1, 0, 2) * 2).reshape(30, 4).max(0) + 1).lower(x).compile()
    data, printed = evaluate(compiled.as_text().encode(), [x])
    assert "fusion(" in printed and "test_evaluator.py" in printed
    np.testing.assert_allclose(np.frombuffer(data, np.float32), compiled(x), 1e-6)


def test_operations_that_jax_expands(evaluate):
    """Against NumPy: JAX writes none of these as one instruction for its CPU back end."""
    x, a = np.array([-14336, -0.5, 0.25, 1, 3], np.float32), normal(4, 4)
    a = a @ a.T + np.eye(4, dtype=np.float32)
    lower = np.linalg.cholesky(a)
    with np.errstate(all="ignore"):
        cases = {
            f"f32[5] {name}(x)": getattr(np, name)(x)
            for name in ("acos", "acosh", "asin", "asinh", "atanh", "cosh", "sinh")
        }
    cases["f32[4,4] cholesky(a), lower=false"] = lower.T
    cases["f32[4,4] triangular-solve(a, a), left_side=true, lower=true, transpose_a=TRANSPOSE"] = np.linalg.solve(
        np.tril(a).T, a
    )
    cases["f32[4,4] triangular-solve(a, a), lower=false, transpose_a=NO_TRANSPOSE"] = a @ np.linalg.inv(np.triu(a))
    for operation, want in cases.items():
        data, _ = evaluate(
            f"e {{ x = f32[5] parameter(0) a = f32[4,4] parameter(1) r = {operation} }}".encode(), [x, a]
        )
        np.testing.assert_allclose(np.frombuffer(data, np.float32), want.ravel(), 1e-5, 1e-5, err_msg=operation)


def test_batch_norm_and_custom_calls(evaluate):
    x, w = normal(2, 3, 4, 5), normal(4)

    def norm(v, scale, offset):
        return (v - v.mean((0, 1, 3), keepdims=True)) / jnp.sqrt(v.var((0, 1, 3), keepdims=True) + 0.1) * scale[
            :, None
        ] + offset[:, None]

    def call(target, config="2", operands="x", shape="f32[2,3,4,5]"):
        return f'{shape} custom-call({operands}), custom_call_target="{target}", backend_config="{config}"'

    cases = {
        "f32[2,3,4,5] get-tuple-element(t), index=0": norm(x, w, w),
        "f32[2,3,4,5] batch-norm-inference(x, w, w, m, v), epsilon=0.1, feature_index=2": norm(x, w, w),
        "(f32[2,3,4,5], f32[4], f32[4]) batch-norm-grad(x, w, m, v, x), epsilon=0.1, feature_index=2": jax.vjp(
            norm, x, w, w
        )[1](x),
        call("AwsNeuronRmsNorm", operands="x, w, eps"): x * w[:, None] / np.sqrt((x * x).mean(2, keepdims=True) + 0.1),
        call("AwsNeuronSilu"): jax.nn.silu(x),
        call("AwsNeuronGelu"): jax.nn.gelu(x, approximate=False),
        call("AwsNeuronSoftmax"): jax.nn.softmax(x, 2),
        call("ResizeNearest", "00", shape="f32[2,6,12,5]"): x.repeat(2, 1).repeat(3, 2),
        call("ResizeNearestGrad", "00", shape="f32[2,1,2,5]"): x.reshape(2, 1, 3, 2, 2, 5).sum((2, 4)),
    }
    start = """x = f32[2,3,4,5] parameter(0)  w = f32[4] parameter(1)  eps = f32[] constant(0.1)
        t = (f32[2,3,4,5], f32[4], f32[4]) batch-norm-training(x, w, w), epsilon=0.1, feature_index=2
        m = f32[4] get-tuple-element(t), index=1  v = f32[4] get-tuple-element(t), index=2"""
    for operation, want in cases.items():
        data, _ = evaluate(f"e {{ {start} r = {operation} }}".encode(), [x, w])
        want = np.concatenate([np.ravel(part) for part in jax.tree.leaves(want)])
        np.testing.assert_allclose(np.frombuffer(data, np.float32), want, 1e-4, 1e-5, err_msg=operation)
