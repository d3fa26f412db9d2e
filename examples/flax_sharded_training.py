"""Trains a Flax transformer on 8 emulated cores, which XLA's partitioner shares it among, and compares with one CPU.

    python examples/flax_sharded_training.py [data | fsdp | fsdp+tensor]...

Needs `flax` and `optax`. Only the shardings of the weights and of the batch differ between the strategies.
"""

import functools
import sys
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import numpy as np
import opentrn
import optax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P


class Sizes(NamedTuple):
    words: int
    length: int
    width: int
    layers: int
    batch: int
    steps: int


TINY = Sizes(words=32, length=8, width=32, layers=1, batch=16, steps=3)
SMALL = Sizes(words=256, length=128, width=128, layers=2, batch=16, steps=4)
# The sizes of the mesh's axes "data" and "model".
MESHES = {"data": (-1, 1), "fsdp": (-1, 1), "fsdp+tensor": (-1, 2)}


class Run(NamedTuple):
    losses: list[float]
    # Of one step, on one device.
    flops: float
    weight_bytes: int


def by_batch(x: jax.Array) -> jax.Array:
    """Keeps activations split by text, so that it is the weights that are gathered."""
    return x if jax.sharding.get_abstract_mesh().empty else jax.lax.with_sharding_constraint(x, P("data"))


class Block(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array, _: None) -> tuple[jax.Array, None]:
        x = by_batch(x)
        mask = nn.make_causal_mask(x[..., 0])
        x += nn.MultiHeadAttention(4, use_bias=False, name="attention")(nn.LayerNorm()(x), mask=mask)
        hidden = nn.gelu(nn.Dense(4 * x.shape[-1], name="up")(nn.LayerNorm()(x)))
        return x + nn.Dropout(0.1, deterministic=False)(nn.Dense(x.shape[-1], name="down")(hidden)), None


class Transformer(nn.Module):
    sizes: Sizes

    @nn.compact
    def __call__(self, text: jax.Array) -> jax.Array:
        words = nn.Embed(self.sizes.words, self.sizes.width)
        places = self.param("places", nn.initializers.normal(), (self.sizes.length, self.sizes.width))
        split = {"params": True, "dropout": True}
        blocks = nn.scan(nn.remat(Block), variable_axes={"params": 0}, split_rngs=split, length=self.sizes.layers)
        x, _ = blocks()(words(text) + places, None)
        return by_batch(words.attend(nn.LayerNorm()(by_batch(x))))


def spec_of(strategy: str, path: Any, array: Any) -> P:
    """A block's weights have the layer as their first axis. The optimiser's moments are sharded as their weights."""
    name = jax.tree_util.keystr(path)
    if strategy == "data" or array.ndim < 2 or "bias" in name or "scale" in name:
        return P()
    if "kernel" not in name:
        return P(None, "data")
    if "'down'" in name:
        return P(None, "model", "data")
    return P(None, "model", None, "data") if "'out'" in name else P(None, "data", "model")


OPTIMISER = optax.adamw(3e-3)


@functools.cache
def initial(sizes: Sizes) -> Any:
    def make(key: jax.Array) -> Any:
        weights = Transformer(sizes).init({"params": key, "dropout": key}, np.zeros((1, sizes.length), np.int32))
        return weights, OPTIMISER.init(weights)

    with jax.default_device(jax.devices("cpu")[0]):
        return jax.device_get(jax.jit(make)(jax.random.key(0)))


def train(devices: list[Any], strategy: str, sizes: Sizes) -> Run:
    """Each text counts from a random word in a random stride."""

    def step(state: Any, text: jax.Array, count: jax.Array) -> tuple[Any, jax.Array]:
        def loss_of(weights: Any) -> jax.Array:
            scores = Transformer(sizes).apply(weights, text[:, :-1], rngs={"dropout": jax.random.key(count)})
            return optax.softmax_cross_entropy_with_integer_labels(scores, text[:, 1:]).mean()

        weights, moments = state
        loss, gradients = jax.value_and_grad(loss_of)(weights)
        updates, moments = OPTIMISER.update(gradients, moments, weights)
        return (optax.apply_updates(weights, updates), moments), loss

    mesh = Mesh(np.array(devices).reshape(MESHES[strategy]), ("data", "model"))
    shardings = jax.tree.map_with_path(lambda *leaf: NamedSharding(mesh, spec_of(strategy, *leaf)), initial(sizes))
    state = jax.device_put(initial(sizes), shardings)
    random = np.random.default_rng(1)
    starts = random.integers(sizes.words, size=(sizes.steps, sizes.batch, 1))
    texts = (starts + random.integers(1, 4, starts.shape) * np.arange(sizes.length + 1)) % sizes.words
    batches = [jax.device_put(text.astype(np.int32), NamedSharding(mesh, P("data"))) for text in texts]
    with jax.set_mesh(mesh):
        jitted = jax.jit(step, out_shardings=(shardings, None), donate_argnums=0)
        compiled = jitted.lower(state, batches[0], 0).compile()
    losses = []
    for count, batch in enumerate(batches):
        state, loss = compiled(state, batch, count)
        losses.append(float(loss))
    held = sum(weight.addressable_shards[0].data.nbytes for weight in jax.tree.leaves(state[0]))
    cost: Any = compiled.cost_analysis()
    return Run(losses, cost["flops"], held)


@functools.cache
def reference(sizes: Sizes) -> Run:
    return train(jax.devices("cpu")[:1], "data", sizes)


def main(strategies: list[str]) -> bool:
    """Says whether all losses were the CPU's."""
    worst = 0.0
    for count, strategy in [(1, "data"), *((8, strategy) for strategy in strategies)]:
        with opentrn.reports() as reports:
            run = train(jax.devices("neuron")[:count], strategy, SMALL)
        apart = np.abs(np.divide(run.losses, reference(SMALL).losses) - 1).max()
        worst = max(worst, apart)
        instructions = [report["instructions"] for report in reports]
        print(
            f"{strategy} on {count}: loss {run.losses[0]:.4f} -> {run.losses[-1]:.4f}, {apart:.0e} from the CPU's. "
            f"A device holds {run.weight_bytes >> 10} KiB of weights, and its step has {run.flops / 1e6:.0f} Mflop "
            f"and {min(instructions)} to {max(instructions)} instructions"
        )
    return worst < 1e-3


if __name__ == "__main__":
    jax.config.update("jax_platforms", "neuron,cpu")
    raise SystemExit(not main(sys.argv[1:] or [*MESHES]))
