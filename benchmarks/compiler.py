"""Compile time against XLA CPU's, peak memory, and growth with depth, on models of real sizes.

usage: python benchmarks/compiler.py [--target CHIP] [--lnc 2] [--save DIR] [NAME...]
"""

import argparse
import os
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxlib import _jax

COMMAND = os.environ.get("OPENTRN", "target/release/opentrn")
Model = tuple[Callable[..., Any], list[Any]]


def floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, np.float32)


def integers(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, np.int32)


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
    width, hidden, heads, groups, head, vocabulary, context = 4096, 14336, 32, 8, 128, 128256, 4096

    def halves(*shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, jnp.bfloat16)

    def norm(x: Array, gain: Array) -> Array:
        wide = x.astype(np.float32)
        return (wide * lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + 1e-5)).astype(x.dtype) * gain

    def layer(x: Array, w: dict[str, Array], position: Array, store: Callable[..., Any]) -> Any:
        positions = jnp.arange(tokens) + (position if tokens == 1 else 0)
        angles = positions[:, None, None] * 500000 ** (-(jnp.arange(head) % (head // 2)) / (head // 2))

        def rotated(x: Array) -> Array:
            low, high = jnp.split(x, 2, -1)
            return (x * jnp.cos(angles) + jnp.concatenate([-high, low], -1) * jnp.sin(angles)).astype(x.dtype)

        q, k, v = ((norm(x, w["norm1"]) @ w[name].T).reshape(tokens, -1, head) for name in "qkv")
        q, k = rotated(q).reshape(tokens, groups, -1, head), rotated(k)
        cache, keys, values = store(k, v)
        k, v = (keys, values) if tokens == 1 else (k, v)
        scores = jnp.einsum("tgrd,sgd->grts", q, k, preferred_element_type=np.float32) * head**-0.5
        scores = jnp.where(jnp.arange(len(k)) <= positions[:, None], scores, -1e30)
        x = x + jnp.einsum("grts,sgd->tgrd", jax.nn.softmax(scores).astype(x.dtype), v).reshape(x.shape) @ w["o"].T
        y = norm(x, w["norm2"])
        return x + (jax.nn.silu(y @ w["gate"].T) * (y @ w["up"].T)) @ w["down"].T, cache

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
        return caches, norm(x, ends["norm"]) @ ends["head"].T

    stack = (layers,) * is_scan
    shapes = {"q": (heads * head, width), "k": (groups * head, width), "v": (groups * head, width)}
    shapes |= {"o": (width, heads * head), "gate": (hidden, width), "up": (hidden, width), "down": (width, hidden)}
    weights = {name: halves(*stack, *shape) for name, shape in shapes.items()}
    weights |= {"norm1": halves(*stack, width), "norm2": halves(*stack, width)}
    cache = [halves(*stack, context, groups, head)] * 2
    ends = {"embedding": halves(vocabulary, width), "norm": halves(width), "head": halves(vocabulary, width)}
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


def compile_ours(graph: Path, target: str, cores: str) -> tuple[float, int]:
    """Seconds and peak MiB of the whole process."""
    start = time.perf_counter()
    # A child's peak counts the memory of the process that forked it, so a small one stands between.
    script = "import resource as r,subprocess as s,sys;s.run(sys.argv[1:],check=True);print(r.getrusage(-1)[2])"
    command = [COMMAND, "compile", str(graph), "--target", target, "--lnc", cores]
    command += ["--output", str(graph.with_suffix(".neff"))]
    subprocess.run(command, check=True)
    seconds = time.perf_counter() - start
    return seconds, int(subprocess.check_output(["python3", "-c", script, *command])) >> 10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(MODELS))
    parser.add_argument("--target", default="trn2")
    parser.add_argument("--lnc", default="1")
    parser.add_argument("--save", type=Path, help="only write the graphs, into this folder")
    options = parser.parse_args()
    for name in options.names:
        function, arguments = MODELS[name]
        donated = [0] if name.startswith("llama") else []
        lowered = jax.jit(function, donate_argnums=donated).lower(*arguments)
        module = _jax.mlir.mlir_module_to_xla_computation(lowered.as_text(), use_tuple_args=False, return_tuple=False)
        with tempfile.TemporaryDirectory() as scratch:
            graph = Path(options.save or scratch) / f"{name}.pb"
            graph.write_bytes(module.as_serialized_hlo_module_proto())
            if options.save:
                continue
            seconds, peak = min(compile_ours(graph, options.target, options.lnc) for _ in range(2))
        line = f"{name}: {seconds:.3f} s, {peak} MiB"
        # XLA takes minutes for the deepest model.
        if not name.endswith("x100"):
            start = time.perf_counter()
            lowered.compile()
            line += f", {seconds / (time.perf_counter() - start):.2f}x XLA CPU's compile time"
        print(line, flush=True)


if __name__ == "__main__":
    main()
