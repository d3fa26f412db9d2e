"""Automatic partitioning: values and shardings on the platform `neuron`, against the CPU."""

import os
import random
import sys

import jax
import jax.numpy as jnp
import numpy as np
import opentrn
import pytest
from harness import EXAMPLES
from jax import lax
from jax.sharding import PartitionSpec as P
from jax_platforms import agrees, mesh_of, put, rand

sys.path.insert(0, str(EXAMPLES))
pytestmark = pytest.mark.usefixtures("on_neuron")


def in_a_long_loop(x, y):
    return lax.scan(lambda x, _: (jnp.tanh(x.T @ y / 8), x[0].sum()), x, length=70)


def in_branches(x, y):
    def step(state):
        return state[0] + 1, lax.cond(state[0] % 2, lambda x: x @ y / 8, lambda x: jnp.roll(x.T, 3, 0), state[1])

    return lax.while_loop(lambda state: state[0] < 3 + (y[0, 0] > 0), step, (0, x))


FUNCTIONS = {
    "product": lambda x, y: jax.value_and_grad(lambda x: jax.nn.softmax(x @ y.T)[:, 1].sum())(x),
    "movement": lambda x, y: (x.T + y, jnp.roll(x, 3, 0), x[::-1, 1:6], jnp.pad(y, 4), x.reshape(2, 4, 2, 4)),
    "joined": lambda x, y: (jnp.concatenate([x, y[:4]]), jnp.cumsum(x, 0), x.argmax(0), (x > y).any(1)),
    "indexing": lambda x, y: (x[y.argmin(1)], x.at[y.argmax(0)].add(y), lax.dynamic_slice(x, (y.argmax(), 1), (3, 4))),
    "sorting": lambda x, y: (jnp.sort(x, 0), lax.top_k(y, 2)),
    "halo": lambda x, y: jax.grad(
        lambda x: (lax.conv(x[None, None], y[None, None, :3, :3], (1, 1), "SAME") ** 2).sum()
    )(x),
    "random": lambda x, y: x * jax.random.bernoulli(jax.random.key(3), 0.5, y.shape),
    "loop": in_a_long_loop,
    "branches": in_branches,
}
SPECS = [(), ("a",), ("b",), (None, "a"), ("a", "b"), ("b", "a"), (("a", "b"),), (None, ("b", "a"))]


@pytest.mark.parametrize("seed", range(8 if os.environ.get("OPENTRN_EVERY") else 1))
@pytest.mark.parametrize("name", FUNCTIONS)
def test_any_shardings(name, seed):
    draw = random.Random(f"{name} {seed}")
    order = draw.sample(range(8), 8) if seed % 2 else range(8)
    specs = draw.choice(SPECS[1:]), draw.choice(SPECS)

    def function(devices):
        mesh = mesh_of([devices[n] for n in order], a=2, b=4)
        return jax.jit(FUNCTIONS[name])(put(rand(8, 8), mesh, *specs[0]), put(rand(9, 8)[1:], mesh, *specs[1]))

    agrees(function, 1e-4)


@pytest.mark.parametrize(
    "given, wanted, emitted",
    [
        (P("a"), P(None, "a"), "all-to-all"),
        (P(("a", "b")), P(("b", "a")), "collective-permute"),
        (P("a", "b"), P(), "replica_groups=mesh["),
        (P(), P("b", "a"), "partition-id"),
    ],
)
def test_resharding(given, wanted, emitted):
    def function(devices):
        mesh = mesh_of(devices, a=2, b=4)
        x = put(rand(8, 8).astype(jnp.bfloat16), mesh, *given)
        compiled = jax.jit(jnp.negative, out_shardings=jax.NamedSharding(mesh, wanted)).lower(x).compile()
        assert devices[0].platform == "cpu" or emitted in compiled.as_text()
        return compiled(x)

    agrees(function)


@pytest.mark.parametrize(
    "window, strides, padding",
    [((3, 2), (2, 1), "SAME"), ((3, 3), (2, 2), "VALID"), ((2, 3), (3, 3), [(1, 0), (2, 2)])],
)
def test_the_gradient_of_pooling_across_devices(window, strides, padding):
    """Against one device, because XLA's own partitioning of it is wrong."""

    @jax.jit
    @jax.grad
    def gradient(x):
        pooled = lax.reduce_window(x, -np.inf, lax.max, window, strides, padding)
        return (pooled * rand(*pooled.shape)).sum()

    x = rand(16, 8).round()
    got = gradient(put(x, mesh_of(jax.devices(), a=4, b=2), "a", "b"))
    np.testing.assert_allclose(got, gradient(jax.device_put(x, jax.devices("cpu")[0])), 1e-5, 1e-5)


def test_a_reshape_splits_an_axis_of_the_mesh():
    agrees(lambda devices: jax.jit(lambda x: x.reshape(2, 4, 3).sum(1))(put(rand(8, 3), mesh_of(devices, a=8), "a")))


def test_eager_operations_constraints_and_a_partly_manual_map():
    def function(devices):
        mesh = mesh_of(devices, a=2, b=2)
        x = put(rand(4, 6), mesh, "a", "b")
        partly = jax.shard_map(
            lambda x: lax.psum(x @ x.T, "a"), mesh=mesh, in_specs=P("a"), out_specs=P(), axis_names={"a"}
        )
        constrained = jax.jit(lambda x: lax.with_sharding_constraint(x @ x.T, jax.NamedSharding(mesh, P("b"))) * 2)
        alone = put(rand(3), mesh_of(devices[5:], a=1), "a")
        return x.mean(), x[1], x.T @ x, jax.jit(partly)(x), constrained(x), alone @ alone

    agrees(function)


def test_donation_updates_each_block_in_place():
    mesh = mesh_of(jax.devices(), a=4)
    w = put(rand(8, 8), mesh, "a") + 0
    addresses = [shard.data.unsafe_buffer_pointer() for shard in w.addressable_shards]
    new = jax.jit(lambda w, x: w - w @ x, donate_argnums=0)(w, put(rand(8, 8), mesh, None, "a"))
    assert w.is_deleted() and [shard.data.unsafe_buffer_pointer() for shard in new.addressable_shards] == addresses
    np.testing.assert_allclose(new, rand(8, 8) - rand(8, 8) @ rand(8, 8), 1e-5, 1e-5)


@pytest.mark.parametrize("rounds", [1, 70])
def test_each_device_does_its_share_also_in_a_loop(rounds):
    def flops(count):
        mesh = mesh_of(jax.devices(), a=count)
        arguments = put(rand(64, 32), mesh, "a"), put(rand(32, 32), mesh)
        chain = jax.jit(lambda x, w: lax.fori_loop(0, rounds, lambda _, x: x @ w, x))
        return chain.lower(*arguments).compile().cost_analysis()["flops"]

    assert flops(8) == pytest.approx(flops(1) / 8, 0.01)


def test_a_kernel_outside_shard_map_sees_whole_arrays():
    from nki_in_frameworks import scaled_product

    x = rand(8, 4)
    got = jax.jit(lambda x: scaled_product(x, x, 2.0))(put(x, mesh_of(jax.devices(), a=4), "a"))
    np.testing.assert_allclose(got, 2 * x.T @ x, 1e-5, 1e-5)


@pytest.mark.parametrize("strategy", ["data", "fsdp", "fsdp+tensor"])
def test_a_flax_transformer_trains_as_on_the_cpu(strategy, monkeypatch):
    pytest.importorskip("flax")
    import flax_sharded_training as example

    monkeypatch.delenv("OPENTRN_CHECK")
    with opentrn.reports() as reports:
        ours = example.train(jax.devices(), strategy, example.TINY)
    np.testing.assert_allclose(ours.losses, example.reference(example.TINY).losses, 1e-4)
    assert ours.flops < example.reference(example.TINY).flops / 6
    assert [report["collectives"]["rank"] for report in reports] == [*range(8)] * example.TINY.steps
