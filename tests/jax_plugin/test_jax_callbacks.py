"""Callbacks, which the host runs between NEFFs."""

import signal

import jax
import jax.numpy as jnp
import numpy as np
import opentrn
import pytest
from jax import lax
from jax.experimental import checkify, io_callback
from jax.sharding import PartitionSpec as P
from jax_platforms import agrees, mesh_of, put, rand

pytestmark = pytest.mark.usefixtures("on_neuron")


def sees_the_same(function, order=list):
    """`function` is given a platform's devices, and a callback that notes its arguments."""
    seen = {"neuron": [], "cpu": []}

    def on(devices):
        def note(*values):
            seen[devices[0].platform].append([np.asarray(value).tolist() for value in values])

        results = jax.block_until_ready(function(devices, note))
        jax.effects_barrier()
        return results

    agrees(on)
    assert order(seen["neuron"]) == order(seen["cpu"]) != []


def test_print(capfd):
    jax.jit(lambda x: jax.debug.print("x is {}, and {y}", x, y=2 * x))(np.float32(2.5))
    jax.jit(lambda: jax.debug.print("nothing", ordered=True))()
    jax.effects_barrier()
    assert capfd.readouterr().out == "x is 2.5, and 5.0\nnothing\n"


def test_ordered_callbacks_in_loops_and_branches():
    def function(_, note):
        def step(x, n):
            jax.debug.callback(note, n, x, ordered=True)
            branches = [lambda x: (jax.debug.callback(note, -x, ordered=True), x + 1)[1], lambda x: 2 * x, jnp.negative]
            return lax.switch(n - 1, branches, x), x.sum()

        def more(x):
            io_callback(note, None, x.max())
            return x.max() < 40

        def halve(x):
            return lax.cond(x[0] % 2 == 0, lambda: (io_callback(note, None, x, ordered=True), x // 2)[1], lambda: x + 7)

        x, sums = jax.jit(lambda x: lax.scan(step, x, jnp.arange(6)))(jnp.arange(3))
        jax.effects_barrier()
        x = jax.jit(lambda x: lax.while_loop(more, lambda x: 3 * abs(x), x))(x).block_until_ready()
        return sums, jax.jit(lambda x: lax.fori_loop(0, 70, lambda _, x: halve(x), x))(x)

    sees_the_same(function)


@pytest.mark.filterwarnings("ignore")
def test_values_of_every_kind_come_and_go():
    def swap(*values):
        return [np.flip(value) for value in values]

    def function(_):
        values = [rand(3, 5).astype(kind) for kind in ("bool", "int8", "bfloat16", "float64", "int64", "float32")]
        values += [np.zeros((0, 2), "f4"), np.int16(7)]
        return jax.jit(lambda *x: jax.pure_callback(swap, [jax.typeof(v.T) for v in x], *(v.T for v in x)))(*values)

    # A callback's thread sees only the global setting.
    jax.config.update("jax_enable_x64", True)
    try:
        agrees(function)
    finally:
        jax.config.update("jax_enable_x64", False)


def test_gradients_batches_and_donation():
    @jax.custom_jvp
    def sine(x):
        return jax.pure_callback(np.sin, jax.typeof(x), x, vmap_method="sequential")

    sine.defjvps(lambda tangent, _, x: tangent * jnp.cos(x))
    step = jax.jit(lambda w: w - jax.grad(lambda w: (jax.vmap(sine)(w @ w) * w).sum())(w), donate_argnums=0)
    agrees(lambda _: step(step(jnp.asarray(rand(3, 3)))), 1e-4)


def test_on_a_sharded_array_a_callback_sees_all_of_it_once():
    def function(devices, note):
        def step(x, _):
            jax.debug.callback(note, x)
            return jax.pure_callback(lambda x: np.roll(x, 1), jax.typeof(x), x) + x.sum(0), None

        def ordered(x):
            io_callback(note, None, x.sum(), ordered=True)
            return x + 1

        x = put(np.arange(16).reshape(4, 4), mesh_of(devices[::-1], a=2, b=2), "a", "b")
        return jax.jit(ordered)(jax.jit(lambda x: lax.scan(step, x, length=3)[0])(x))

    sees_the_same(function)


def test_under_shard_map_each_device_calls_back():
    def function(devices, note):
        def step(_, x):
            jax.debug.callback(note, lax.axis_index("a"), x)
            doubled = jax.pure_callback(lambda x: 2 * x, jax.ShapeDtypeStruct(x.shape, x.dtype), x)
            return lax.ppermute(doubled, "a", [(n, (n + 1) % 4) for n in range(4)])

        mesh = mesh_of(devices, a=4)
        each = jax.shard_map(
            lambda x: lax.fori_loop(0, 3, step, x), mesh=mesh, in_specs=P("a"), out_specs=P("a"), check_vma=False
        )
        return jax.jit(each)(np.arange(8))

    sees_the_same(function, sorted)


def test_the_report_says_what_the_host_did():
    def step(_, x):
        jax.debug.callback(id, x)
        return x + 1

    with opentrn.reports() as reports:
        jax.jit(lambda x: lax.fori_loop(0, 3, step, x))(1.0)
    host = {row["what"]: row for row in reports[0]["host"]}
    assert {what: row["count"] for what, row in host.items()} == {"callback": 3, "loop": 3}
    assert host["callback"]["source"].startswith(f"{__file__}:{step.__code__.co_firstlineno + 1} ")
    with opentrn.reports() as reports:
        jax.jit(jnp.negative)(1.0)
    assert "host" not in reports[0]


@pytest.mark.parametrize("count", [1, 4])
def test_a_callback_that_fails_fails_the_call(count):
    def fail(_):
        raise KeyError("from the host")

    x = put(rand(4), mesh_of(jax.devices(), a=count), "a")
    with pytest.raises(jax.errors.JaxRuntimeError, match="from the host"):
        jax.jit(lambda x: jax.pure_callback(fail, jax.typeof(x), x).sum())(x)
    with pytest.raises(jax.errors.JaxRuntimeError, match="Incorrect output shape"):
        jax.jit(lambda x: jax.pure_callback(np.sum, jax.typeof(x), x))(x)
    assert x.sum() == pytest.approx(rand(4).sum())


def test_ctrl_c_in_a_callback_reaches_the_caller():
    def step(x):
        jax.debug.callback(lambda x: x > 2 and signal.raise_signal(signal.SIGINT), x)
        return x + 1

    endless = jax.jit(lambda x: lax.while_loop(lambda x: x > 0, step, x))
    assert endless(0) == 0
    with pytest.raises(KeyboardInterrupt):
        endless(1).block_until_ready()
    assert endless(-1) == -1


def test_checkify():
    error, _ = jax.jit(checkify.checkify(lambda x: x[7], checkify.index_checks))(jnp.ones(3))
    assert "out-of-bounds" in error.get()


def test_a_partitioned_callback_is_refused():
    with pytest.raises(opentrn.UnsupportedError, match="shard_map"):
        jax.jit(lambda x: jax.debug.print("{}", x, partitioned=True))(put(rand(4), mesh_of(jax.devices(), a=4), "a"))
