"""`opentrn compile`, and `run` on HLO, against XLA's CPU back end and NumPy."""

import json
import re

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from harness import EXAMPLES, members, opentrn
from jax import lax
from jaxlib import _jax

CHIPS = ["trn1", "trn2", "trn3"]


@pytest.fixture(autouse=True)
def sanitized(monkeypatch):
    """Whatever the compiler emits must also pass `opentrn check`."""
    monkeypatch.setenv("OPENTRN_CHECK", "1")


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def proto(function, inputs):
    text = jax.jit(function, keep_unused=True).lower(*inputs).as_text()
    computation = _jax.mlir.mlir_module_to_xla_computation(text, use_tuple_args=False, return_tuple=False)
    return computation.as_serialized_hlo_module_proto()


def run(folder, graph, inputs, *options):
    np.savez(folder / "in.npz", **inputs)
    opentrn("run", graph, "--inputs", folder / "in.npz", "--outputs", folder / "out.npz", *options)
    return dict(np.load(folder / "out.npz"))


def run_function(folder, function, inputs, *options):
    (folder / "graph.pb").write_bytes(proto(function, inputs))
    outputs = run(folder, folder / "graph.pb", {f"input{n}": x for n, x in enumerate(inputs)}, *options)
    return [outputs[f"output{n}"] for n in range(len(outputs))]


def small_cnn_gradient(first, second, x):
    def loss(first, second):
        y = jax.nn.relu(lax.conv(x, first, (2, 2), "SAME"))
        y = lax.reduce_window(y, -jnp.inf, lax.max, (1, 1, 3, 3), (1, 1, 2, 2), "SAME")
        y = (y - y.mean((0, 2, 3), keepdims=True)) * lax.rsqrt(y.var((0, 2, 3), keepdims=True) + 1e-5)
        return jnp.tanh(lax.conv_general_dilated(y, second, (1, 1), "SAME", feature_group_count=4)).mean()

    return jax.grad(loss, (0, 1))(first, second)


def stem_loss(x, kernel):
    return jnp.tanh(lax.conv(x, kernel, (2, 2), "SAME") / 12).sum()


def swap_layers(x):
    source, target = jnp.argmax(x[:, 0, :2], 0).astype(np.int32)
    return lax.dynamic_update_index_in_dim(x, -x[source], target, 0).at[1, 3].set(x[0, 0])


def decode_step(table, cache, x):
    tokens = jnp.argmax(x, 1).astype(np.int32)
    query = table[tokens]
    cache = lax.dynamic_update_slice_in_dim(cache, query[:, None], tokens[0] % 7, 1)
    weights = jax.nn.softmax(jnp.einsum("bd,btd->bt", query, cache) / 8)
    return cache, *lax.top_k(jnp.einsum("bt,btd->bd", weights, cache) @ table.T, 5)


def halve_until_small(x):
    def body(state):
        return lax.cond(state[1] % 2 == 0, lambda v: v / 2, lambda v: v.T / 3, state[0]), state[1] + 1

    return lax.while_loop(lambda state: jnp.abs(state[0]).max() > 1e-2, body, (x, np.int32(0)))


def exact_integers(x):
    a, b = lax.bitcast_convert_type(x, np.int32)
    return a * b, a // (b >> 9), a ^ b, a.sum(dtype=np.int32), jnp.sort(a), jnp.cumsum(a), a @ b


PROGRAMS = {
    "dot": (lambda a, b: a @ b, [(129, 257), (257, 513)]),
    "wide softmax": (jax.nn.log_softmax, [(3, 4097)]),
    "cnn gradient": (small_cnn_gradient, [(8, 3, 3, 3), (12, 2, 3, 3), (2, 3, 21, 18)]),
    "stem gradient": (jax.grad(stem_loss, (0, 1)), [(2, 3, 40, 37), (20, 3, 7, 7)]),
    "linear layers": (lambda x, w: (x @ w.T, w @ x[0], x.ravel() @ x.ravel()), [(130, 400), (257, 400)]),
    "long slices": (swap_layers, [(5, 70, 64)]),
    "decode step": (decode_step, [(300, 64), (3, 40, 64), (3, 300)]),
    "loop and branch": (halve_until_small, [(33, 33)]),
    "integers": (exact_integers, [(2, 300)]),
    "embedding gradient": (lambda t, x: t.at[jnp.argmax(x, 1)].add(x), [(50, 20), (200, 20)]),
    "functions": (lambda x: (jnp.sin(x * 100), jnp.expm1(x), lax.erf(x), jnp.floor(x), jnp.abs(x) ** x), [(5, 127)]),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_programs_agree_with_xla_on_every_chip(tmp_path, name):
    function, shapes = PROGRAMS[name]
    inputs = [normal(*shape, seed=n) for n, shape in enumerate(shapes)]
    expected = jax.tree.leaves(jax.jit(function)(*inputs))
    for seed, chip in enumerate(CHIPS):
        outputs = run_function(tmp_path, function, inputs, "--target", chip, "--schedule-seed", seed)
        for got, want in zip(outputs, map(np.asarray, expected), strict=True):
            if want.dtype.kind == "f":
                np.testing.assert_allclose(got.reshape(want.shape), want, 1e-4, 2e-5 * np.abs(want).max())
            else:
                np.testing.assert_array_equal(got.view(want.dtype).reshape(want.shape), want)


@pytest.mark.parametrize("name", [name for name in PROGRAMS if name != "loop and branch"])
def test_without_branches_every_opcode_is_the_vendors_or_one_that_nki_documents(tmp_path, name):
    known = bytes.fromhex(
        "0102212324414243454647484953636465676869 6A6B6C6D6E6F72747C7E8C92 A0A4A7A8B1C1C4CCCED4D6D8DAE8 51"
    )
    # Those that save a pass over a tile: reductions and scans on the way, and a step before a second operand.
    known += bytes.fromhex("9A9B9DE5E6EA")
    function, shapes = PROGRAMS[name]
    (tmp_path / "graph.pb").write_bytes(proto(function, [normal(*shape) for shape in shapes]))
    for chip in CHIPS:
        opentrn("compile", tmp_path / "graph.pb", "--target", chip, "--output", tmp_path / "graph.neff")
        files = members(tmp_path / "graph.neff")
        streams = [data for file, data in files.items() if re.search(r"/(PE|Activation|Pool|DVE|SP)0?\.bin$", file)]
        assert len(streams) == 5
        assert {opcode for stream in streams for opcode in stream[::64]} <= set(known)


@pytest.mark.parametrize("chip", CHIPS)
def test_a_transpose_keeps_every_bit(tmp_path, chip):
    x = np.random.default_rng(0).integers(0, 2**32, (300, 129), np.uint32).view(np.float32)
    x[0, :4] = np.inf, -0.0, np.nan, 1e-45
    (got,) = run_function(tmp_path, jnp.transpose, [x], "--target", chip)
    np.testing.assert_array_equal(got.view(np.uint32), x.T.view(np.uint32))


def test_the_transformer_block_is_what_it_says(tmp_path):
    weights = {"wq": (256, 4, 64), "wk": (256, 4, 64), "wv": (256, 4, 64), "wo": (4, 64, 256)}
    weights |= {"up": (256, 1024), "down": (1024, 256)}
    w = {name: normal(*shape, seed=n) / 16 for n, (name, shape) in enumerate(weights.items())}
    x = normal(128, 256).astype(np.float64)

    def norm(x):
        return x / np.sqrt(np.square(x).mean(1, keepdims=True) + 1e-5)

    q, k, v = (np.einsum("td,dhe->hte", norm(x), w[name]) for name in ("wq", "wk", "wv"))
    shares = np.tril(np.exp(q @ k.transpose(0, 2, 1) / 8))
    residual = x + np.einsum("hte,hed->td", shares / shares.sum(2, keepdims=True) @ v, w["wo"])
    wide = norm(residual) @ w["up"]
    got = run(tmp_path, EXAMPLES / "transformer_block.hlo", w | {"x": x.astype(np.float32)})
    np.testing.assert_allclose(got["y"], residual + wide / (1 + np.exp(-wide)) @ w["down"], 1e-4, 1e-4)


def test_auto_cast_rounds_what_it_says_and_is_reported(tmp_path):
    a, b = normal(40, 70), normal(70, 30)

    def bf16(x):
        return x.astype(ml_dtypes.bfloat16).astype(np.float32)

    expected = {"none": [a @ b, a * a], "matmult": [bf16(a) @ bf16(b), a * a]}
    expected["all"] = [bf16(a) @ bf16(b), bf16(bf16(a) * bf16(a))]
    for mode, (product, square) in expected.items():
        options = ["--auto-cast", mode, "--report", tmp_path / "report.json"]
        outputs = run_function(tmp_path, lambda a, b: (a @ b, a * a), [a, b], *options)
        np.testing.assert_allclose(outputs[0], product, 1e-5, 1e-5)
        np.testing.assert_array_equal(outputs[1], square)
        assert json.loads((tmp_path / "report.json").read_text())["precision"]["auto_cast"] == mode


def test_the_same_graph_gives_the_same_bytes_however_it_was_saved(tmp_path):
    text = (EXAMPLES / "transformer_block.hlo").read_bytes()
    (tmp_path / "windows.hlo").write_bytes(b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n"))
    opentrn("compile", EXAMPLES / "transformer_block.hlo", "--output", tmp_path / "a.neff")
    opentrn("compile", tmp_path / "windows.hlo", "--output", tmp_path / "b.neff", "--dump-ir", tmp_path / "ir")
    assert (tmp_path / "a.neff").read_bytes() == (tmp_path / "b.neff").read_bytes()
    stages = sorted((tmp_path / "ir").iterdir(), key=lambda stage: int(stage.name.split("-")[0]))
    assert " on core 0, " in stages.pop(-4).read_text()
    assert [stage.suffix for stage in stages] == [".hlo"] * 2 + [".nest"] * 5 + [".kernel"] * 3
    opentrn("compile", stages[1], "--output", tmp_path / "legal.neff")


def test_an_aliased_output_updates_its_input_and_f64_warns(tmp_path):
    (tmp_path / "step.hlo").write_text(
        """HloModule step, input_output_alias={ {0}: (0, {}, must-alias) }
        ENTRY main {
          w = f32[200,200] parameter(0)  rate = f64[] parameter(1)  narrow = f32[] convert(rate)
          rates = f32[200,200] broadcast(narrow), dimensions={}  t = f32[200,200] transpose(w), dimensions={1,0}
          change = f32[200,200] multiply(t, rates)  next = f32[200,200] subtract(w, change)
          ROOT both = (f32[200,200], f32[200,200]) tuple(next, w) }"""
    )
    assert "f64 is narrowed" in opentrn("compile", tmp_path / "step.hlo", "-o", tmp_path / "step.neff").stderr
    w = normal(200, 200)
    outputs = run(tmp_path, tmp_path / "step.neff", {"input0": w, "input1": np.float32([0.5])})
    np.testing.assert_array_equal(outputs["output0"], w - w.T / 2)
    np.testing.assert_array_equal(outputs["output1"], w)


@pytest.mark.parametrize(
    "line, status, message",
    [
        ("y = f32[3,4] add(x, x)", 2, r"malformed HLO.*y = f32\[3,4\] add\(f32\[4,3\] x, f32\[4,3\] x\)"),
        (
            'y = f32[4,3] custom-call(x), custom_call_target="Mine"',
            3,
            r'"Mine".*y = f32\[4,3\] custom-call\(f32\[4,3\]',
        ),
        ("y = f32[4,3,4,3] dot(x, x), lhs_contracting_dims={0}", 2, "malformed HLO.*dot"),
        ("y = s2[4,3] convert(x)", 3, "not supported.*s2"),
        ("y = f32[<=4,3] negate(x)", 3, "not supported.*dynamic"),
        ("y = f32[4,3,9999999999] broadcast(x), dimensions={0,1}", 3, r"elements.*y = f32\[4,3,9999999999\] broadcast"),
    ],
)
def test_a_refusal_names_the_operation_and_its_source(tmp_path, line, status, message):
    source = 'metadata={source_file="model.py" source_line=12}'
    (tmp_path / "bad.hlo").write_text(f"HloModule m\nENTRY e {{\n  x = f32[4,3] parameter(0)\n  {line}, {source}\n}}")
    error = opentrn("compile", tmp_path / "bad.hlo", "--output", tmp_path / "bad.neff", status=status).stderr
    assert re.search(message, error, re.DOTALL), error
    assert "bad.hlo" in error and "line 4" in error and "model.py:12" in error, error
    assert not (tmp_path / "bad.neff").exists()


def test_the_graph_is_never_overwritten(tmp_path):
    graph = tmp_path / "graph.pb"
    graph.write_bytes(before := proto(jnp.negative, [normal(3)]))
    opentrn("compile", graph, "--output", graph, status=2)
    assert graph.read_bytes() == before
