"""Sampling and routing from plain JAX: the modelled time on trn2, and a warm call on the emulator beside XLA's CPU.

opentrn exec -- python benchmarks/sampling.py [NAME...]
"""

import sys
import time
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import opentrn
from jax import lax

TOKENS, EXPERTS, VOCABULARY = 4096, 64, 128256


def nucleus(logits: jax.Array) -> jax.Array:
    ordered = jnp.sort(logits)[:, ::-1]
    inside = (jax.nn.softmax(ordered).cumsum(-1) < 0.9).sum(-1, keepdims=True)
    return jnp.where(logits < jnp.take_along_axis(ordered, inside, -1), -np.inf, logits)


def cases() -> dict[str, tuple[Callable[..., Any], list[np.ndarray]]]:
    rng = np.random.default_rng(0)
    logits = rng.standard_normal((8, VOCABULARY), np.float32)
    rows = rng.standard_normal((TOKENS, 1024), np.float32)
    tokens = rng.integers(0, VOCABULARY, TOKENS, np.int32)
    key = np.array([0, 1], np.uint32)
    return {
        "top-50": (lambda x: lax.top_k(x, 50), [logits]),
        "top-50-bf16": (lambda x: lax.top_k(x, 50), [logits.astype(jnp.bfloat16)]),
        "sort": (jnp.sort, [logits]),
        "argsort": (jnp.argsort, [logits]),
        "argmax": (lambda x: x.argmax(-1), [logits]),
        "cumsum": (lambda x: x.cumsum(-1), [logits]),
        "nucleus": (nucleus, [logits]),
        "categorical": (jax.random.categorical, [key, logits]),
        "dropout": (lambda key, x: jnp.where(jax.random.bernoulli(key, 0.9, x.shape), x / 0.9, 0), [key, rows]),
        "bincount": (lambda x: jnp.bincount(x, length=VOCABULARY), [tokens]),
        "segment-sum": (lambda x, ids: jax.ops.segment_sum(x, ids, TOKENS // 2), [rows, tokens % (TOKENS // 2)]),
        "searchsorted": (jnp.searchsorted, [np.sort(rows[:, 0]), rows[0]]),
        "routing": (lambda x: jnp.argsort(lax.top_k(x, 2)[1].ravel()), [rows[:, :EXPERTS].copy()]),
    }


def warm_ms(function: Callable[..., Any], arrays: list[np.ndarray], platform: str) -> float:
    placed, jitted = jax.device_put(arrays, jax.devices(platform)[0]), jax.jit(function)
    times = []
    for _ in range(4):
        start = time.perf_counter()
        jax.block_until_ready(jitted(*placed))
        times.append(time.perf_counter() - start)
    return 1000 * min(times[1:])


def main(names: list[str]) -> None:
    warnings.simplefilter("ignore", opentrn.PortabilityWarning)
    for name, (function, arrays) in cases().items():
        if names and name not in names:
            continue
        model = opentrn.compile(jax.jit(function).lower(*arrays).as_text(dialect="hlo"), target="trn2")
        ours, theirs = (warm_ms(function, arrays, platform) for platform in ("neuron", "cpu"))
        modelled = model.profile().total_ns / 1000
        print(f"{name}: {modelled:.0f} us modelled; emulated in {ours:.1f} ms, XLA CPU {theirs:.1f} ms", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
