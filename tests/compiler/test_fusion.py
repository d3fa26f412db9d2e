"""Attention and long softmaxes, however they are spelt: XLA's values, with the large ones kept on the chip."""

import os
import zlib

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import opentrn
import pytest
from harness import opentrn as command
from jax.nn import dot_product_attention, log_softmax, logsumexp, softmax
from lowered import execute

pytestmark = pytest.mark.filterwarnings(r"ignore:warning\[nan\]")
EVERY = bool(os.environ.get("OPENTRN_EVERY"))
CHIPS = ["trn1", "trn2", "trn3"]
BF16, F16, F32 = ml_dtypes.bfloat16, np.float16, np.float32
LEAST = np.finfo(F32).min


def compiled(folder, function, inputs, chip="trn2"):
    """The model, and the shapes of its results."""
    traced = jax.jit(function, keep_unused=True).trace(*inputs)
    source, neff = folder / "graph.hlo", folder / "graph.neff"
    source.write_text(traced.lower(lowering_platforms=("tpu",)).as_text(dialect="hlo"))
    command("compile", source, "--target", chip, "--output", neff)
    return opentrn.load(neff), jax.tree.leaves(traced.out_info)


def assert_like_xla(folder, name, function, inputs):
    """Without OPENTRN_EVERY, each case has one chip of its own."""
    expected = [np.asarray(x, F32) for x in jax.tree.leaves(jax.jit(function)(*inputs))]
    tolerance = 2e-5 if inputs[0].dtype == F32 else 3e-2
    for chip in CHIPS if EVERY else [CHIPS[zlib.crc32(name.encode()) % 3]]:
        model, shapes = compiled(folder, function, inputs, chip)
        for ours, theirs in zip(execute(model, inputs, shapes, check=True), expected, strict=True):
            scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
            np.testing.assert_allclose(ours.astype(F32), theirs, tolerance, tolerance * scale, err_msg=chip)
    return model


def microseconds(folder, function, *inputs):
    return compiled(folder, function, inputs)[0].profile().total_ns / 1000


def written(model, function, inputs):
    """The bytes that go to HBM, besides the results."""
    results = jax.tree.leaves(jax.eval_shape(function, *inputs))
    return model.profile()["hbm_written_bytes"] - sum(x.size * x.dtype.itemsize for x in results)


def normal(*shapes, dtype=BF16):
    rng = np.random.default_rng(len(shapes))
    return [rng.standard_normal(shape, F32).astype(dtype) for shape in shapes]


def heads(queries=520, keys=None, dtype=BF16, count=4, width=32):
    return normal((count, queries, width), *[(count, keys or queries, width)] * 2, dtype=dtype)


def distance(scores):
    return jnp.arange(scores.shape[-2])[:, None] - jnp.arange(scores.shape[-1])


def attention(change, weigh=softmax):
    def function(q, k, v, *rest):
        scores = jnp.einsum("htd,hsd->hts", q, k, preferred_element_type=F32) * 0.17
        return weigh(change(scores, *rest)).astype(v.dtype) @ v

    return function


def hidden(fill, least=0, most=1 << 20):
    return attention(lambda s: jnp.where((distance(s) >= least) & (distance(s) <= most), s, fill))


def gradient(function):
    return jax.grad(lambda *x: jnp.sin(function(*x).astype(F32)).sum(), (0, 1, 2))


def repeated(q, k, v):
    k, v = (jnp.repeat(x, 2, 0) for x in (k, v))
    scores = q @ k.mT / 8 + jnp.triu(jnp.full((q.shape[1],) * 2, -jnp.inf, q.dtype), 1)
    return softmax(scores.astype(F32)).astype(q.dtype) @ v


def capped(q, k, v):
    return softmax(jnp.where(jnp.tri(q.shape[1], dtype=bool), 3 * jnp.tanh(q @ k.mT / 16), -1e4)) @ v


def as_in_torch(q, k, v):
    """The rule for `scaled_dot_product_attention`: a group's heads are the rows of one matrix."""
    scores = jnp.matmul(q.reshape(len(k), -1, q.shape[2]), k.mT, preferred_element_type=F32)
    scores = scores.reshape(*q.shape[:2], -1) * 0.17
    scores = jnp.where(distance(scores) >= 0, scores, -jnp.inf)
    shift = scores.max(-1, keepdims=True)
    powers = jnp.exp(scores - jnp.where(shift != -jnp.inf, shift, 0))
    total = powers.sum(-1, keepdims=True)
    mixed = jnp.matmul(powers.astype(v.dtype).reshape(len(k), -1, k.shape[1]), v, preferred_element_type=F32)
    return (mixed.reshape(q.shape) / jnp.where(total != 0, total, 1)).astype(q.dtype)


def with_sink(scores):
    largest = jnp.maximum(scores.max(-1, keepdims=True), 1.5)
    powers = jnp.exp(scores - largest)
    return powers / (powers.sum(-1, keepdims=True) + jnp.exp(1.5 - largest))


def shifted_by(change):
    def weigh(scores):
        powers = jnp.exp(scores - change(scores.max(-1, keepdims=True)))
        return powers / powers.sum(-1, keepdims=True)

    return weigh


def with_mean_score(q, k, v, real):
    scores = jnp.where(real, q @ k.mT, LEAST)
    powers = jnp.exp(scores - scores.max(-1, keepdims=True))
    total = powers.sum(-1, keepdims=True)
    return powers @ v / total, (powers * scores).sum(-1, keepdims=True) / total


def tokens_first(**settings):
    return lambda *x: dot_product_attention(*x, **settings)


def padded(scores, real):
    return jnp.where(distance(scores) >= 0, scores + jnp.where(real, 0, LEAST), LEAST)


def added(fill, gain):
    return attention(lambda s, real: s * gain + jnp.where((distance(s) >= 0) & real, 0, fill))


def huge_values(*shape, **settings):
    q, k, v = heads(*shape, **settings)
    return [q / 8, k, ((3 + np.tanh(v.astype(F32))) * 5e37).astype(v.dtype)]


def spoilt(inputs, which, index, value):
    inputs[which][index] = value
    return inputs


def grouped(tokens=520):
    return normal((4, tokens, 32), (2, tokens, 32), (2, tokens, 32))


def by_token(tokens=520):
    return normal((2, tokens, 4, 32), (2, tokens, 2, 32), (2, tokens, 2, 32))


SOME = np.random.default_rng(0).random((520, 520)) < 0.7
SPELLINGS = {
    "plain": (attention(lambda s: s), heads(300, 700)),
    "causal": (hidden(-1e30), heads()),
    "fp32": (hidden(-jnp.inf), heads(dtype=F32)),
    "fp16": (hidden(-1e9), heads(dtype=F16)),
    "wide heads": (hidden(LEAST), heads(640, count=2, width=160)),
    "window": (hidden(LEAST, most=100), heads(800, count=2)),
    "library": (tokens_first(is_causal=True, local_window_size=(130, 0)), by_token()),
    "repeated and added": (repeated, grouped()),
    "capped in bf16": (capped, heads()),
    "torch": (as_in_torch, grouped()),
    "mask as input": (attention(lambda s, mask: jnp.where(mask, s, -1e30)), [*heads(), SOME]),
    "mask as constant": (attention(lambda s: s + np.triu(np.full((520, 520), -1e9, F32), 1)), heads()),
    "bias": (attention(lambda s, bias: s + bias), [*heads(), *normal((4, 520, 520))]),
    "alibi": (attention(lambda s: s - jnp.abs(distance(s)) * jnp.arange(1, 5)[:, None, None] / 64), heads()),
    "sink": (attention(lambda s: s, with_sink), heads()),
    "sigmoid": (attention(lambda s: jnp.where(distance(s) >= 0, s, -jnp.inf), jax.nn.sigmoid), heads()),
    "online": (attention(lambda s: s * 30), heads(130, 12_000, count=1)),
    "online and masked": (hidden(-jnp.inf, -9000, -7000), heads(200, 12_000, count=1)),
    "gradient": (gradient(hidden(-1e30)), heads(count=2)),
    "fp32 gradient": (gradient(hidden(-jnp.inf, most=100)), heads(700, dtype=F32, count=1)),
    "grouped gradient": (gradient(tokens_first(is_causal=True)), by_token(400)),
    "repeated gradient": (gradient(repeated), grouped()),
    "long gradient": (gradient(hidden(-1e30, -3000)), heads(200, 7000, dtype=F32, count=1)),
}
EXTREMES = {
    "rows that are all masked": (hidden(-1e30, 200), heads(count=2)),
    "rows that are all -inf": (hidden(-jnp.inf, 200), heads(count=2)),
    "their gradient": (gradient(hidden(-1e30, 200)), heads(count=1, dtype=F32)),
    "padding on the left": (attention(padded), [*heads(count=2), np.arange(520) >= 50]),
    "padding under an added -1e9": (added(-1e9, 60), [*heads(count=2), np.arange(520) >= 50]),
    "scores above an added -1e9": (added(-1e9, 2.0**31), [*heads(count=2), np.ones(520, bool)]),
    "huge values": (attention(lambda s: s), huge_values(count=2)),
    "huge values under a mask": (hidden(-1e30, 100), huge_values(count=2, dtype=F32)),
    "online, with huge values": (attention(lambda s: s), huge_values(130, 12_000, count=1)),
    "an infinite value under the mask": (hidden(-1e30), spoilt(heads(count=2), 2, (0, 515, 3), np.inf)),
    "a NaN key under an added mask": (repeated, spoilt(grouped(), 1, (0, 515, 3), np.nan)),
    "an infinite first key": (hidden(-1e30), spoilt(heads(count=2), 1, (0, 0, 3), np.inf)),
    "huge scores": (attention(lambda s: s * 1e25), heads(count=2, dtype=F32)),
    "fp16 weights near 0": (
        attention(lambda s: s - 25, shifted_by(lambda m: jnp.maximum(m, 0))),
        heads(count=2, dtype=F16),
    ),
    "fp16 weights far above 1": (attention(lambda s: s, shifted_by(lambda m: m - 15)), heads(count=2, dtype=F16)),
    "a reciprocal under a mask that multiplies": (
        attention(lambda s: 1 / s * (distance(s) >= 0).astype(F32), lambda s: s),
        [
            np.ones((1, 768, 32), F32),
            np.resize(np.repeat(F32([1, -1]), 32), (1, 768, 32)),
            heads(768, dtype=F32)[2][:1],
        ],
    ),
    "online, with masked scores as factors": (
        with_mean_score,
        [*heads(130, 12_000, dtype=F32, count=1), np.arange(12_000) > 10_000],
    ),
    "online, all masked": (hidden(LEAST, 100), heads(200, 12_000, count=1)),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_attention_keeps_its_scores_on_the_chip(name, tmp_path):
    function, inputs = SPELLINGS[name]
    model = assert_like_xla(tmp_path, name, function, inputs)
    assert written(model, function, inputs) <= 4 * sum(x.nbytes for x in inputs[:3])


@pytest.mark.parametrize("name", EXTREMES)
def test_skipped_blocks_leave_the_extremes_as_they_are(name, tmp_path):
    assert_like_xla(tmp_path, name, *EXTREMES[name])


def long_rows():
    (x,) = normal((130, 30_001), dtype=F32)
    x[1, :20_000], x[2], x[3, 5], x[4, -1], x[5] = -np.inf, -np.inf, np.inf, np.nan, x[5] - 1e4
    return x


def cross_entropy(logits, labels):
    return -jnp.take_along_axis(log_softmax(logits.astype(F32)), labels[:, None], 1)


LONG = {
    "logsumexp": lambda: (lambda x: logsumexp(x, -1), [long_rows()]),
    "softmax": lambda: (softmax, [long_rows()]),
    "cross-entropy": lambda: (cross_entropy, [long_rows().astype(BF16), np.arange(130, dtype=np.int32) * 231]),
    "of a matmul": lambda: (lambda x, w: logsumexp(x @ w.T, -1), normal((130, 32), (30_001, 32), dtype=F32)),
}


@pytest.mark.parametrize("name", LONG)
def test_long_rows_are_reduced_with_no_copy_in_hbm(name, tmp_path):
    function, inputs = LONG[name]()
    model = assert_like_xla(tmp_path, name, function, inputs)
    assert written(model, function, inputs) < 10_000


def test_masks_that_follow_from_indices_save_their_share(tmp_path):
    inputs = [jax.ShapeDtypeStruct((2, 4096, 128), BF16)] * 3
    whole, causal, window = (
        microseconds(tmp_path, function, *inputs)
        for function in (attention(lambda s: s), hidden(-1e30), hidden(-1e30, most=256))
    )
    assert causal < 0.7 * whole and window < 0.45 * whole


def test_the_gradient_of_long_attention_stores_no_scores(tmp_path):
    inputs = [jax.ShapeDtypeStruct((1, 8192, 1, 128), BF16)] * 3
    function = gradient(tokens_first(is_causal=True))
    assert written(compiled(tmp_path, function, inputs)[0], function, inputs) < 8192 * 8192 / 2
