"""Sampling and routing from plain JAX: the modelled time on trn2, and a warm call on the emulator beside XLA's CPU.

usage: python -m benchmarks sampling [NAME...]
"""

import sys
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import opentrn
from jax import lax

from conformance import workloads, xla
from conformance.warm_calls import warm_call

TOKENS = 4096
EXPERTS = 64
VOCABULARY = workloads.CHIP.vocabulary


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
    operations = workloads.operations(workloads.CHIP)
    return {
        **{name: (operations[name].function, [logits]) for name in ("top-k", "sort", "argmax", "cumsum")},
        "top-k-bf16": (operations["top-k"].function, [logits.astype(jnp.bfloat16)]),
        "argsort": (jnp.argsort, [logits]),
        "nucleus": (nucleus, [logits]),
        "categorical": (jax.random.categorical, [key, logits]),
        "dropout": (lambda key, x: jnp.where(jax.random.bernoulli(key, 0.9, x.shape), x / 0.9, 0), [key, rows]),
        "bincount": (lambda x: jnp.bincount(x, length=VOCABULARY), [tokens]),
        "segment-sum": (lambda x, ids: jax.ops.segment_sum(x, ids, TOKENS // 2), [rows, tokens % (TOKENS // 2)]),
        "searchsorted": (jnp.searchsorted, [np.sort(rows[:, 0]), rows[0]]),
        "routing": (lambda x: jnp.argsort(lax.top_k(x, 2)[1].ravel()), [rows[:, :EXPERTS].copy()]),
    }


def main(names: list[str]) -> None:
    warnings.simplefilter("ignore", opentrn.PortabilityWarning)
    for name, (function, arrays) in cases().items():
        if names and name not in names:
            continue
        model = opentrn.compile(xla.hlo_from_function(function, arrays), target="trn2")
        ours, theirs = (1000 * warm_call(function, arrays, platform)[0] for platform in ("neuron", "cpu"))
        modelled = model.profile().total_ns / 1000
        print(f"{name}: {modelled:.0f} us modelled; emulated in {ours:.1f} ms, XLA CPU {theirs:.1f} ms", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
