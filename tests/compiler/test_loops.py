"""Loops, slices and updates at run-time places, repeated layers, and arrays of full size."""

import jax
import jax.numpy as jnp
import numpy as np
import opentrn
import pytest
from harness import opentrn as command
from jax import lax
from lowered import execute


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def spec(*shape, dtype=jnp.bfloat16):
    return jax.ShapeDtypeStruct(shape, dtype)


def compiled(function, *arguments, donate=(), **options):
    lowered = jax.jit(function, donate_argnums=donate, keep_unused=True).lower(*arguments)
    return opentrn.compile(lowered.compiler_ir("hlo"), **options)


def assert_as_xla(function, *inputs, tolerance=0.0, **options):
    model = compiled(function, *inputs, **options)
    expected = jax.tree.leaves(jax.jit(function)(*inputs))
    results = execute(model, [np.array(x) for x in jax.tree.leaves(inputs)], expected)
    for got, wanted in zip(results, expected, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=tolerance, atol=tolerance)
    return model


@pytest.fixture(autouse=True)
def sanitized(monkeypatch):
    monkeypatch.setenv("OPENTRN_CHECK", "1")


def swap(i, a):
    j = (7 * i) % len(a)
    return a.at[i].set(a[j]).at[j].set(a[i])


UPDATES = {
    "set": lambda i, a: a.at[i].set(a[i - 1] + 1),
    "add": lambda i, a: a.at[2 * i].add(a[i]),
    "column": lambda i, a: a.at[i, i % 7].multiply(2),
    "branch": lambda i, a: lax.cond(i % 3 == 0, lambda: a.at[i].set(-a[i - 1]), lambda: a),
    "swap": swap,
    "rows": lambda i, a: a.at[jnp.array([1, 3]) * i].set(a[i] + 1),
    "inner loop": lambda i, a: lax.fori_loop(0, i % 3, lambda j, a: a.at[i, j].add(1), a),
}


@pytest.mark.filterwarnings("ignore::opentrn.PortabilityWarning")
@pytest.mark.parametrize("name", UPDATES)
def test_updates_in_a_loop_move_only_their_rows(name):
    a = normal(301, 100)
    model = assert_as_xla(lambda a: lax.fori_loop(1, len(a), UPDATES[name], a), a)
    assert model.profile()["hbm_written_bytes"] < 5 * a.nbytes


INVARIANT_WORK = {
    "branch": lambda j, n, a, b: lax.cond(j % 2 == 0, lambda: a, lambda: b),
    "counted loop": lambda j, n, a, b: lax.fori_loop(0, 3000, lambda k, y: y + b, a),
    "run-time loop": lambda j, n, a, b: lax.fori_loop(0, n, lambda k, y: y + b, a),
}


@pytest.mark.filterwarnings("ignore::opentrn.PortabilityWarning")
@pytest.mark.parametrize("name", INVARIANT_WORK)
def test_work_on_invariant_values_stays_in_its_branch_or_inner_loop(name):
    def nested(n, a, b):
        def inner(j, x):
            return x + INVARIANT_WORK[name](j, n, a, b)

        return lax.fori_loop(0, n, lambda i, x: lax.fori_loop(0, n, inner, x), a)

    a = np.arange(1, 9, dtype=np.float32)
    assert_as_xla(nested, np.int32(3), a, -3 * a)


def recurrence(xs, w, reverse=False):
    return lax.scan(lambda h, x: (jnp.tanh(h @ w / 8 + x),) * 2, xs[0], xs, reverse=reverse)[1]


@pytest.mark.parametrize(("steps", "reverse"), [(211, False), (256, True), (1100, False)])
def test_a_recurrence_keeps_its_state_and_weights_on_the_chip(steps, reverse):
    xs, w = normal(steps, 8, 128), normal(128, 128) / 2
    model = assert_as_xla(lambda xs, w: recurrence(xs, w, reverse), xs, w, tolerance=1e-4)
    profile = model.profile()
    assert profile["hbm_read_bytes"] < 1.1 * xs.nbytes + 3 * w.nbytes
    assert profile["hbm_written_bytes"] < 2.2 * xs.nbytes


def test_the_gradient_of_a_scan():
    gradient = jax.grad(lambda xs, w: recurrence(xs, w).sum(), (0, 1))
    assert_as_xla(gradient, normal(150, 3, 20), normal(20, 20), tolerance=1e-3)


def test_counters_of_64_bits():
    with jax.enable_x64():
        assert_as_xla(lambda a: lax.fori_loop(0, 400, lambda i, a: a.at[399 - i].add(a[i]), a), normal(400, 5))


CACHE_UPDATES = {
    "slice": lambda cache, at, new: lax.dynamic_update_slice(cache, new, (0, 0, at[0], 0)),
    "index_copy": lambda cache, at, new: cache.at[:, :, at[:2]].set(jnp.concatenate([new, -new], 2)),
    "each row": lambda cache, at, new: cache.at[jnp.arange(3), :, at].set(new[:, :, 0]),
    "vmap": lambda cache, at, new: jax.vmap(lambda c, p, n: lax.dynamic_update_slice(c, n, (0, p, 0)))(cache, at, new),
}


@pytest.mark.parametrize("name", CACHE_UPDATES)
@pytest.mark.parametrize("at", [[5, 0, 511], [512, 7, -600]])
def test_a_donated_cache_is_updated_in_place(name, at):
    cache = normal(3, 2, 512, 16)
    model = assert_as_xla(CACHE_UPDATES[name], cache, np.int32(at), normal(3, 2, 1, 16), donate=0)
    profile = model.profile()
    assert profile["hbm_read_bytes"] + profile["hbm_written_bytes"] < cache.nbytes / 20


def mlp(x, up, down):
    return x + jax.nn.relu(x @ up) @ down


@pytest.mark.parametrize("lnc", [1, 2])
def test_layers_have_one_body_whether_scanned_or_written_out(lnc):
    def scanned(x, *weights):
        return lax.scan(lambda x, layer: (mlp(x, *layer), None), x, weights)[0]

    def written_out(x, layers):
        for layer in layers:
            x = mlp(x, *layer)
        return x

    x, up, down = spec(512, 2048), spec(2048, 8192), spec(8192, 2048)
    one = compiled(mlp, x, up, down, lnc=lnc)
    stacked = [spec(24, *weight.shape) for weight in (up, down)]
    for model in (compiled(scanned, x, *stacked, lnc=lnc), compiled(written_out, x, [(up, down)] * 24, lnc=lnc)):
        assert len(model.neff) < 8 * len(one.neff)
        profile = model.profile()
        assert profile["total_ns"] < 1.1 * 24 * one.profile()["total_ns"]
        assert profile["hbm_written_bytes"] < 3 * 24 * x.size * 2 + 24 * one.profile()["hbm_written_bytes"]


def test_functions_pass_through_assembly_and_the_debugger(tmp_path):
    model = assert_as_xla(recurrence, normal(256, 4, 32), normal(32, 32), tolerance=1e-4)
    (tmp_path / "a.neff").write_bytes(model.neff)
    command("disasm", tmp_path / "a.neff", "--output", tmp_path / "text")
    assert any("function_call" in path.read_text() for path in (tmp_path / "text").glob("*.tasm"))
    command("asm", tmp_path / "text", "--output", tmp_path / "b.neff")
    command("debug", tmp_path / "b.neff", "-x", "step 200", "-x", "continue")
    inputs = [normal(256, 4, 32), normal(32, 32)]
    np.testing.assert_equal(dict(opentrn.load(tmp_path / "b.neff").run(inputs)), dict(model.run(inputs)))


def sparse(path, shape, dtype, rows):
    """An array in a file with holes, of which only these rows are not zeros."""
    array = np.lib.format.open_memmap(path, "w+", dtype, shape)
    for index in rows:
        array[index] = np.random.default_rng(index).integers(1, 100, array[index].shape)
    return array


def test_offsets_past_4_gib(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENTRN_CHECK", "0")
    rows = np.int32([3, 70_000, 131_075, 139_999])
    table = sparse(tmp_path / "table.npy", (140_000, 32_768), np.int8, rows)

    def parts(table, rows):
        scanned = lax.scan(lambda _, row: (None, table[row, :50]), None, jnp.tile(rows, 100))[1]
        return table[rows], table[rows[3]], table[rows, rows % 32_768], table[139_999, 7:], scanned

    model = compiled(parts, spec(*table.shape, dtype=np.int8), rows)
    expected = [table[rows], table[rows[3]], table[rows, rows % 32_768], table[-1, 7:], table[np.tile(rows, 100), :50]]
    for got, wanted in zip(execute(model, [table, rows], expected), expected, strict=True):
        np.testing.assert_array_equal(got, wanted)


@pytest.mark.parametrize(
    ("function", "shape", "message"),
    [
        (lambda x: x[0], (1 << 18, 1 << 18), "more than 68719476735 elements"),
        (lambda x: x[:, :4] + 1, (4, 1 << 31), "2^31 or more elements apart"),
    ],
)
def test_what_is_too_large_is_refused(function, shape, message):
    with pytest.raises(opentrn.Error, match=message.replace("^", r"\^")):
        compiled(function, spec(*shape, dtype=np.int8))
