"""Compile time against XLA CPU's, peak memory, and growth with depth, on models of real sizes.

usage: python -m benchmarks compiler [--target CHIP] [--lnc 2] [--save DIR] [NAME...]
"""

import argparse
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from conformance import workloads, xla
from conformance.clock import least, timed
from conformance.command import call, peak_bytes
from conformance.workloads import array

Model = tuple[Callable[..., Any], list[Any]]

floats = partial(array, dtype=np.float32)
integers = partial(array, dtype=np.int32)


def layer_norm(x: Array, affine: Array) -> Array:
    centred = x - x.mean(-1, keepdims=True)
    return centred * lax.rsqrt(jnp.square(centred).mean(-1, keepdims=True) + 1e-5) * affine[0] + affine[1]


def layers_of(count: int, width: int) -> list[dict[str, Any]]:
    sizes = {"qkv": (width, 3 * width), "out": (width, width), "up": (width, 4 * width), "down": (4 * width, width)}
    layer = {name: (floats(*size), floats(size[1])) for name, size in sizes.items()}
    return [layer | {"norms": (floats(2, width), floats(2, width))}] * count


def block(w: dict[str, Any], x: Array, attend: Callable[..., Array]) -> Array:
    def linear(name: str, x: Array) -> Array:
        return x @ w[name][0] + w[name][1]

    parts = jnp.split(linear("qkv", layer_norm(x, w["norms"][0])), 3, -1)
    heads = [part.reshape(*x.shape[:2], 12, -1).transpose(0, 2, 1, 3) for part in parts]
    x = x + linear("out", attend(*heads).transpose(0, 2, 1, 3).reshape(x.shape))
    return x + linear("down", jax.nn.gelu(linear("up", layer_norm(x, w["norms"][1]))))


def attention(q: Array, k: Array, v: Array, visible: Any = True) -> Array:
    return jax.nn.softmax(jnp.where(visible, q @ k.swapaxes(2, 3) / np.float32(q.shape[-1] ** 0.5), -1e9)) @ v


def encoder(layers: int, batch: int = 4) -> Model:
    """MiniLM's sizes."""

    def forward(weights: Any, tokens: Array) -> Array:
        x = weights[0][tokens]
        for layer in weights[1]:
            x = block(layer, x, attention)
        return x.mean(1)

    return forward, [(floats(30522, 384), layers_of(layers, 384)), integers(batch, 128)]


def decoder() -> Model:
    """One token of GPT-2 small, with a cache of 256."""

    def step(table: Array, layers: Any, caches: Any, token: Array, position: Array) -> Any:
        x = table[token]
        updated = []
        for layer, cache in zip(layers, caches, strict=True):

            def attend(q: Array, *new: Array, cache: Any = cache) -> Array:
                k, v = (lax.dynamic_update_slice_in_dim(*pair, position, 2) for pair in zip(cache, new, strict=True))
                updated.append((k, v))
                return attention(q, k, v, jnp.arange(256) <= position)

            x = block(layer, x, attend)
        return (x @ table.T).argmax(-1), updated

    caches = [(floats(1, 12, 256, 64),) * 2] * 12
    return step, [floats(50257, 768), layers_of(12, 768), caches, integers(1, 1), integers()]


def resnet(batch: int = 1, size: int = 224) -> Model:
    """ResNet-18, with its batch norms folded into a scale and a bias."""

    def unit(outputs: int, inputs: int, taps: int) -> Any:
        return floats(outputs, inputs, taps, taps), floats(outputs, 1, 1), floats(outputs, 1, 1)

    def convolve(w: Any, x: Array, stride: int) -> Array:
        return lax.conv_general_dilated(x, w[0], (stride, stride), [(w[0].shape[2] // 2,) * 2] * 2) * w[1] + w[2]

    def forward(weights: Any, x: Array) -> Array:
        stem, blocks, head = weights
        x = jax.nn.relu(convolve(stem, x, 2))
        x = lax.reduce_window(x, -jnp.inf, lax.max, (1, 1, 3, 3), (1, 1, 2, 2), [(0, 0), (0, 0), (1, 1), (1, 1)])
        for first, second, *shortcut in blocks:
            y = convolve(second, jax.nn.relu(convolve(first, x, 1 + len(shortcut))), 1)
            x = jax.nn.relu(y + (convolve(shortcut[0], x, 2) if shortcut else x))
        return x.mean((2, 3)) @ head.T

    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    pairs = zip(widths, widths[1:], strict=False)
    blocks = [[unit(b, a, 3), unit(b, b, 3)] + [unit(b, a, 1)] * (a != b) for a, b in pairs]
    return forward, [(unit(64, 3, 7), blocks, floats(1000, 512)), floats(batch, 3, size, size)]


def llama(tokens: int, is_scan: bool, layers: int = 32) -> Model:
    """Llama 3 8B in bf16, with PyTorch's layout of weights. One token is decoded against a cache of 4,096."""
    size = workloads.CHIP
    context = 4096

    def layer(x: Array, weights: list[Array], position: Array, store: Callable[..., Any]) -> Any:
        positions = jnp.arange(tokens) + (position if tokens == 1 else 0)
        half = size.head // 2
        angles = positions[:, None] * 500000 ** (-(jnp.arange(size.head) % half) / half)
        cos, sin = (function(angles).astype(x.dtype) for function in (jnp.cos, jnp.sin))
        block = workloads.Block._make([*(weight.T for weight in weights), cos, sin])
        q, k, v = block.projections(x)
        cache, keys, values = store(k, v)
        if tokens == 1:
            k, v = keys, values
        return block.finish(x, workloads.attention(q, k, v, jnp.arange(len(k)) <= positions[:, None])), cache

    def written_out(caches: Any, weights: Any, x: Array, position: Array) -> Any:
        def store(cache: Any, *new: Array) -> Any:
            cache = [lax.dynamic_update_slice_in_dim(*pair, position, 0) for pair in zip(cache, new, strict=True)]
            return cache, *cache

        updated = []
        for w, cache in zip(weights, caches, strict=True):
            x, cache = layer(x, w, position, partial(store, cache))
            updated.append(cache)
        return x, updated

    def scanned(caches: Any, weights: Any, x: Array, position: Array) -> Any:
        def store(caches: Any, number: Array, *new: Array) -> Any:
            pairs = zip(caches, new, strict=True)
            caches = [lax.dynamic_update_slice(old, rows[None], (number, position, 0, 0)) for old, rows in pairs]
            return caches, caches[0][number], caches[1][number]

        def step(state: Any, own: Any) -> Any:
            return layer(state[0], own[1], position, partial(store, state[1], own[0])), None

        return lax.scan(step, (x, caches), (jnp.arange(layers), weights))[0]

    def forward(caches: Any, weights: Any, ends: Any, ids: Array, position: Array) -> Any:
        x, caches = (scanned if is_scan else written_out)(caches, weights, ends["embedding"][ids], position)
        return caches, workloads.rms_norm(x, ends["norm"]) @ ends["head"].T

    stack = (layers,) * is_scan
    # A block's parameters are its input, its weights and two angles.
    shapes = [parameter.shape[::-1] for parameter in workloads.layers(size)["prefill"].parameters[1:-2]]
    weights = [array(*stack, *shape) for shape in shapes]
    cache = [array(*stack, context, size.kv_heads, size.head)] * 2
    table = array(size.vocabulary, size.width)
    ends = {"embedding": table, "norm": array(size.width), "head": table}
    each = [cache, weights] if is_scan else [[cache] * layers, [weights] * layers]
    return forward, [*each, ends, integers(tokens), integers()]


def training(model: Model) -> Model:
    def step(weights: Any, x: Array) -> Any:
        gradient = jax.grad(lambda weights: jnp.square(model[0](weights, x)).mean())(weights)
        return jax.tree.map(lambda w, g: w - 0.01 * g, weights, gradient)

    return step, model[1]


MODELS = {
    "resnet18": resnet(),
    "minilm": encoder(6),
    "minilm-x10": encoder(60),
    "minilm-x100": encoder(600),
    "gpt2-token": decoder(),
    "resnet18-training": training(resnet(8, 64)),
    "minilm-training": training(encoder(6)),
    "llama-8b-prefill": llama(2048, is_scan=False),
    "llama-8b-prefill-scan": llama(2048, is_scan=True),
    "llama-8b-decode": llama(1, is_scan=False),
    "llama-8b-decode-scan": llama(1, is_scan=True),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(MODELS))
    parser.add_argument("--target", default="trn2")
    parser.add_argument("--lnc", type=int, default=1)
    parser.add_argument("--save", type=Path, help="only write the graphs, into this folder")
    options = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    for name in options.names:
        function, arguments = MODELS[name]
        donated = [0] if name.startswith("llama") else []
        lowered = jax.jit(function, donate_argnums=donated).lower(*arguments)
        with tempfile.TemporaryDirectory() as scratch:
            graph = Path(options.save or scratch) / f"{name}.pb"
            graph.write_bytes(xla.hlo_from_stablehlo(lowered.as_text()))
            if options.save:
                continue
            flags = ["--target", options.target, "--lnc", options.lnc, "--output", graph.with_suffix(".neff")]
            ours = least(call, "compile", graph, *flags)
            peak = peak_bytes("compile", graph, *flags)
        line = f"{name}: {ours.seconds:.3f} s ({ours.cpu_seconds:.3f} s of CPU), {peak / 1e6:.0f} MB"
        # XLA takes minutes for the deepest model.
        if not name.endswith("x100"):
            line += f", {ours.seconds / timed(lowered.compile)[1].seconds:.2f}x XLA CPU's compile time"
        print(line, flush=True)


if __name__ == "__main__":
    main()
