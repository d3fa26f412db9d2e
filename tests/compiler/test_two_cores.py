"""`--lnc 2`: values against XLA's CPU back end under every kind of split, and the splits that the prices choose."""

import json
import os

import jax
import jax.numpy as jnp
import numpy as np
import opentrn
import pytest
from harness import opentrn as command
from jax import lax

pytestmark = pytest.mark.filterwarnings("ignore::opentrn.PortabilityWarning")
SEEDS = range(24 if os.environ.get("OPENTRN_EVERY") else 3)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def hlo_of(function, *arguments, donated=()):
    return jax.jit(function, keep_unused=True, donate_argnums=donated).lower(*arguments).as_text(dialect="hlo")


def attention(q, k, v):
    scores = jnp.einsum("hqd,hkd->hqk", q, k).astype(jnp.float32) / 8
    scores = jnp.where(jnp.tri(*scores.shape[1:], dtype=bool), scores, -1e9)
    return jnp.einsum("hqk,hkd->hqd", jax.nn.softmax(scores).astype(v.dtype), v)


def attention_gradients(*operands):
    return jax.grad(lambda *operands: (attention(*operands) ** 2).sum(), (0, 1, 2))(*operands)


def mlp(x, up, down):
    return jax.nn.silu(x @ up) @ down


def decode(caches, weights, x, position):
    def layer(x, each):
        cache, weight = each
        cache = lax.dynamic_update_slice(cache, jnp.tanh(x @ weight), (position, 0))
        return x + jax.nn.softmax(x @ cache.T) @ cache, cache

    return lax.scan(layer, x, (caches, weights))[::-1]


def power_iteration(matrix, x):
    def step(state):
        y = matrix @ matrix.T @ state[0]
        y /= jnp.linalg.norm(y, axis=0)
        return y, jnp.abs(y - state[0]).max()

    return lax.while_loop(lambda state: state[1] > 1e-5, step, (x, 1.0))[0]


def rows_in_turn(table, x):
    def step(i, table):
        row = lax.cond(table[i].sum() > 0, lambda: jnp.tanh(table @ x)[i] * x, lambda: table.mean(0))
        return table.at[(3 * i + 1) % len(table)].add(row)

    return lax.fori_loop(0, 70, step, table)


def routing(table, x):
    values, places = lax.top_k(x, 3)
    gathered = table[places] * values[..., None]
    return table.at[places].add(gathered), jnp.sort(x), jnp.cumsum(x, 1), jnp.argmax(x @ table, 0)


def dropout(x, seed):
    key = jax.random.key(seed)
    return jax.random.bits(key, (33, 70)), jnp.where(jax.random.bernoulli(key, 0.5, x.shape), x @ x, 0)


def convolutions(x, kernel):
    def loss(x, kernel):
        y = jax.nn.relu(lax.conv(x, kernel, (2, 1), "SAME"))
        return jnp.tanh(lax.conv((y - y.mean((0, 2, 3), keepdims=True)) / 8, kernel, (1, 1), "VALID")).sum()

    return jax.grad(loss, (0, 1))(x, kernel)


def adam(weights, moments, x):
    moments = 0.9 * moments + 0.1 * jax.grad(lambda weights: jnp.tanh(x @ weights).sum())(weights)
    return weights - moments / jnp.sqrt((moments**2).mean()), moments


# Each has its arguments, and those of them that are updated in place.
PROGRAMS = {
    "attention": (attention_gradients, [normal(3, 70, 16) / n for n in (1, 2, 3)], ()),
    "decode": (decode, [normal(70, 12, 160) / 9, normal(70, 160, 160) / 99, normal(1, 160), np.int32(5)], (0,)),
    "while": (power_iteration, [np.abs(normal(140, 40)), normal(140, 3) + 2], ()),
    "rows": (rows_in_turn, [normal(80, 300), normal(300) / 20], (0,)),
    "routing": (routing, [normal(50, 260), normal(140, 50)], ()),
    "random": (dropout, [normal(90, 90), np.uint32(7)], ()),
    "convolutions": (convolutions, [normal(3, 6, 15, 9), normal(6, 6, 3, 3) / 4], ()),
    "adam": (adam, [normal(130, 300) / 9, normal(130, 300), normal(20, 130)], (0, 1)),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_every_split_gives_the_values_of_xla(name, monkeypatch):
    function, arguments, donated = PROGRAMS[name]
    expected = jax.tree.leaves(jax.jit(function)(*arguments))
    graph = hlo_of(function, *arguments, donated=donated)
    monkeypatch.setenv("OPENTRN_CHECK", "1")
    for seed in SEEDS:
        monkeypatch.setenv("NEURON_CC_FLAGS", f"--internal-split-seed={seed}")
        model = opentrn.compile(graph, target=["trn2", "trn3"][seed // 2 % 2], lnc=2)
        assert model.cores == 2
        inputs = {spec.name: np.array(x).reshape(spec.shape) for spec, x in zip(model.inputs, arguments, strict=True)}
        outputs = model.run(inputs)
        for spec, wanted in zip(model.outputs, expected, strict=True):
            got = outputs[spec.name].reshape(wanted.shape)
            if wanted.dtype == np.float32:
                np.testing.assert_allclose(got, wanted, atol=2e-4 * np.abs(wanted).max(), err_msg=f"seed {seed}")
            else:
                np.testing.assert_array_equal(got, wanted, f"seed {seed}")


def bf16(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.bfloat16)


def compiled(folder, graph, *options):
    """The compiler's report, and how many barriers the first core has."""
    (folder / "graph.hlo").write_text(graph)
    command("compile", folder / "graph.hlo", "-o", folder / "graph.neff", "--report", folder / "report.json", *options)
    barriers = command("disasm", folder / "graph.neff").stdout.count("core_barrier") // 2
    return json.loads((folder / "report.json").read_text()), barriers


@pytest.mark.parametrize(
    ("function", "arguments", "most_barriers"),
    [
        (mlp, [bf16(1024, 1024), bf16(1024, 2048), bf16(2048, 1024)], 0),
        (mlp, [bf16(1, 4096), bf16(4096, 4096), bf16(4096, 4096)], 1),
        (attention, [bf16(8, 1024, 128)] * 3, 0),
        (attention, [bf16(1, 4096, 128)] * 3, 0),
        (lambda x, y: x.T @ y, [bf16(1 << 18, 64)] * 2, 1),
        (lambda x: (x.astype(jnp.float32) ** 2).sum(), [bf16(1 << 24)], 1),
    ],
    ids=["by tokens", "by weights", "by heads", "by queries", "by depth", "a sum"],
)
def test_two_cores_take_little_over_half_the_time(function, arguments, most_barriers, tmp_path):
    graph = hlo_of(function, *arguments)
    one, two = (opentrn.compile(graph, lnc=lnc).profile().total_ns for lnc in (1, 2))
    assert two < 0.66 * one
    assert compiled(tmp_path, graph, "--lnc", 2)[1] <= most_barriers


def test_a_cross_entropy_reads_its_logits_once_on_two_cores_too():
    def loss(logits, labels):
        return -jnp.take_along_axis(jax.nn.log_softmax(logits.astype(jnp.float32)), labels[:, None], 1)

    logits = normal(256, 40_000).astype(jnp.bfloat16)
    labels = np.arange(256, dtype=np.int32) * 150
    model = opentrn.compile(hlo_of(loss, logits, labels), lnc=2)
    assert model.cores == 2 and model.profile()["hbm_read_bytes"] < 1.2 * logits.nbytes
    np.testing.assert_allclose(model.run([logits, labels], check=True)["output0"], loss(logits, labels), rtol=1e-4)


def test_a_small_graph_stays_on_one_core(tmp_path):
    graph = hlo_of(mlp, bf16(16, 64), bf16(64, 256), bf16(256, 64))
    reports = [compiled(tmp_path, graph, "--lnc", lnc)[0] for lnc in (1, 2)]
    assert [(report.pop("lnc"), report["cores"]) for report in reports] == [(1, 1), (2, 1)]
    assert reports[0] == reports[1]


@pytest.mark.parametrize(
    ("settings", "argument", "cores"),
    [
        ({}, None, 1),
        ({"NEURON_LOGICAL_NC_CONFIG": "2"}, None, 2),
        ({"NEURON_LOGICAL_NC_CONFIG": "2", "OPENTRN_TARGET": "trn1"}, None, 1),
        ({"NEURON_LOGICAL_NC_CONFIG": "2", "NEURON_CC_FLAGS": "--lnc 1"}, None, 1),
        ({"NEURON_CC_FLAGS": "--logical-nc-config=2"}, None, 2),
        ({"NEURON_CC_FLAGS": "--logical-nc-config=2"}, 1, 1),
    ],
)
def test_which_setting_wins(settings, argument, cores, monkeypatch):
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    assert opentrn.compile(hlo_of(jnp.exp, bf16(2048, 4096)), lnc=argument).cores == cores


@pytest.mark.parametrize(
    ("target", "lnc", "cause"), [("trn1", 2, "1 on trn1"), ("trn2", 3, "1 or 2"), ("trn2", "x", "lnc")]
)
def test_a_size_that_the_chip_lacks_is_refused(target, lnc, cause):
    with pytest.raises(opentrn.InputError, match=cause):
        opentrn.compile(hlo_of(jnp.exp, bf16(4)), target=target, lnc=lnc)
