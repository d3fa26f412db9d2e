"""Trains a small transformer with JAX on the emulated chip, and compares its losses with the CPU's.

    python examples/jax_train_transformer.py [DEVICES]

With more than one device the batch is split among them, and their gradients are averaged.
"""

import functools
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

WORDS = 32
LENGTH = 16
WIDTH = 32
HEADS = 4
BATCH = 16
RATE = 3e-3


def initial(layers: int) -> dict[str, Any]:
    random = np.random.default_rng(0)

    def matrix(rows: int, columns: int) -> np.ndarray:
        return (random.standard_normal((rows, columns)) / rows**0.5).astype(np.float32)

    shapes = {"qkv": (WIDTH, 3 * WIDTH), "out": (WIDTH, WIDTH), "up": (WIDTH, 4 * WIDTH), "down": (4 * WIDTH, WIDTH)}
    blocks = [{name: matrix(*shape) for name, shape in shapes.items()} for _ in range(layers)]
    return {"words": matrix(WORDS, WIDTH), "places": matrix(LENGTH, WIDTH), "blocks": blocks}


def loss_of(weights: dict[str, Any], text: jax.Array) -> jax.Array:
    x = weights["words"][text[:, :-1]] + weights["places"]
    for block in weights["blocks"]:
        q, k, v = jnp.split((jax.nn.standardize(x) @ block["qkv"]).reshape(*x.shape[:2], 3 * HEADS, -1), 3, 2)
        x += jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape) @ block["out"]
        x += jax.nn.gelu(jax.nn.standardize(x) @ block["up"]) @ block["down"]
    scores = jax.nn.log_softmax(jax.nn.standardize(x) @ weights["words"].T)
    return -jnp.take_along_axis(scores, text[:, 1:, None], 2).mean()


def adam_step(state: Any, text: jax.Array, count: jax.Array) -> tuple[Any, jax.Array]:
    weights, first, second = state
    # The gradient of a mean over devices is summed over them.
    loss, gradients = jax.value_and_grad(lambda weights: jax.lax.pmean(loss_of(weights, text), "batch"))(weights)
    first = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, first, gradients)
    second = jax.tree.map(lambda v, g: 0.99 * v + 0.01 * g * g, second, gradients)
    rate = RATE * jnp.sqrt(1 - 0.99**count) / (1 - 0.9**count)
    weights = jax.tree.map(lambda w, m, v: w - rate * m / (jnp.sqrt(v) + 1e-8), weights, first, second)
    return (weights, first, second), loss


@functools.cache
def step_on(mesh: Mesh) -> Any:
    step = jax.shard_map(adam_step, mesh=mesh, in_specs=(P(), P("batch"), P()), out_specs=P())
    return jax.jit(step, donate_argnums=0)


def train(devices: list[Any], steps: int = 50, layers: int = 2) -> list[float]:
    """Each text counts from a random word in a random stride."""
    mesh = Mesh(devices, "batch")
    weights = initial(layers)
    random = np.random.default_rng(1)
    moments = [jax.tree.map(np.zeros_like, weights) for _ in range(2)]
    state = jax.device_put((weights, *moments), NamedSharding(mesh, P()))
    losses = []
    for count in range(1, steps + 1):
        text = (
            random.integers(WORDS, size=(BATCH, 1)) + random.integers(1, 4, (BATCH, 1)) * np.arange(LENGTH + 1)
        ) % WORDS
        state, loss = step_on(mesh)(state, text.astype(np.int32), np.float32(count))
        losses.append(float(loss))
    return losses


if __name__ == "__main__":
    jax.config.update("jax_platforms", "neuron,cpu")
    ours = train(jax.devices()[: int(sys.argv[1]) if sys.argv[1:] else 1])
    expected = train(jax.devices("cpu")[:1])
    worst = max(abs(a / b - 1) for a, b in zip(ours, expected, strict=True))
    print(f"loss {ours[0]:.4f} -> {ours[-1]:.4f} in {len(ours)} steps, at most {worst:.1e} from the CPU's")
    raise SystemExit(worst > 0.01)
