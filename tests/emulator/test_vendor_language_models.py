"""Vendor-compiled language models that come with no graph to run, against the same models in NumPy.

The whole of CALM3 takes minutes, so it runs only with OPENTRN_EVERY=1.
"""

import os

import numpy as np
import opentrn
import pytest
from harness import CORPUS
from workbench import BF16, normal


def vendor_model(name):
    file = CORPUS / "models" / f"{name}.neff"
    return opentrn.load(file) if file.exists() else pytest.skip(f"there is no {file}")


def wide(array):
    return array.astype(np.float32)


def rms_norm(x, gain, epsilon):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + epsilon) * gain


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def silu(x):
    return x / (1 + np.exp(-x))


def error(actual, expected):
    return np.linalg.norm(wide(actual).ravel() - expected.ravel()) / np.linalg.norm(expected)


def test_a_mixture_of_experts_for_two_cores_of_trn3():
    model = vendor_model("0a7ea64c0526")
    x, gain = normal(2048, dtype=BF16), (1 + 0.1 * normal(2048, seed=1)).astype(BF16)
    router = (0.02 * normal(128, 2048, seed=2)).astype(BF16)
    # Each expert has the same weights, turned by its number.
    first_up, first_down = ((0.02 * normal(*shape, seed=3)).astype(BF16) for shape in [(2048, 384), (192, 2048)])
    up, down = (np.stack([np.roll(first, n, 0) for n in range(128)]) for first in (first_up, first_down))
    # The vendor's compiler chose these layouts for the weights.
    tiled_up = up.reshape(128, 16, 128, 2, 2, 96).transpose(0, 4, 2, 1, 3, 5)
    inputs = [x.reshape(1, 1, -1), router.reshape(128, 16, 128).T, gain.reshape(16, 128).T, down, tiled_up]
    result = model.run({f"input{n}": value for n, value in enumerate(inputs)}, check=True)["output0"]

    hidden = rms_norm(wide(x), wide(gain), 1e-6)
    scores = softmax(wide(router) @ hidden)
    chosen = np.argsort(-scores)[:8]
    expected = np.zeros(2048)
    for expert in chosen:
        gate, value = np.split(hidden @ wide(up[expert]), 2)
        expected += scores[expert] / scores[chosen].sum() * (silu(gate) * value @ wide(down[expert]))
    assert error(result, expected) < 2e-2


def rotated(heads):
    """Rotary embedding of [tokens, heads, 128]."""
    angles = np.arange(len(heads))[:, None, None] * 1e6 ** (-np.arange(64) / 64)
    low, high = np.split(heads, 2, -1)
    cos, sin = wide(np.cos(angles)), wide(np.sin(angles))
    return np.concatenate([low * cos - high * sin, high * cos + low * sin], -1)


def llama_layer(x, weights, ranks):
    """Every rank has the same weights, so each all-reduce multiplies by their number. Also gives the keys."""
    first_gain, query, key, value, out, second_gain, gate, up, down = weights
    hidden = rms_norm(x, first_gain, 1e-5)
    q, k, v = ((hidden @ w).reshape(len(x), -1, 128) for w in (query, key, value))
    q, k = rotated(q), rotated(k)
    scores = np.einsum("qhd,khd->hqk", q, k) / np.float32(128**0.5)
    attended = np.einsum("hqk,khd->qhd", softmax(np.where(np.tri(len(x), dtype=bool), scores, -np.inf)), v)
    x = x + ranks * (attended.reshape(len(x), -1) @ out.T)
    hidden = rms_norm(x, second_gain, 1e-5)
    return x + ranks * ((silu(hidden @ gate) * (hidden @ up)) @ down.T), k


@pytest.mark.skipif("OPENTRN_EVERY" not in os.environ, reason="CALM3 runs only with OPENTRN_EVERY=1")
def test_the_48_layers_of_calm3_on_four_ranks():
    model, ranks, layers, last_token = vendor_model("cd93539c94b1"), 4, 48, 41
    # A rank has 10 GiB of weights. Here each layer draws its matrices from these few.
    pools = {n: [(0.004 * normal(6144, n, seed=seed)).astype(BF16) for seed in range(5)] for n in (1536, 4096)}
    wide_pools = {n: [*map(wide, pool)] for n, pool in pools.items()}
    x, head = normal(64, 6144, dtype=BF16), (0.02 * normal(6144, 16256)).astype(BF16)
    inputs = {"input0": x.T[..., None], "input1": np.arange(64, dtype=np.int32), "input3": np.int32([last_token])}
    rng, expected, keys = np.random.default_rng(0), wide(x), []
    for layer in range(layers):
        weights = []
        for number, columns in enumerate([0, *[1536] * 4, 0, *[4096] * 3], 100 + 9 * layer):
            pick = rng.integers(5)
            inputs[f"input{number}"] = pools[columns][pick] if columns else 1 + 0.1 * normal(6144, seed=number)
            weights.append(wide_pools[columns][pick] if columns else inputs[f"input{number}"])
        expected, layer_keys = llama_layer(expected, weights, ranks)
        keys.append(layer_keys)
    inputs |= {"input532": np.ones(6144, np.float32), "input533": head}
    logits = rms_norm(expected[last_token], 1, 1e-5) @ wide(head)

    for outputs in opentrn.on_ranks(ranks, lambda _: model.run(inputs), timeout=3600):
        errors = [error(outputs[f"output{1 + 2 * layer}"], keys[layer]) for layer in range(layers)]

        assert max(errors) < 3e-2
        assert error(outputs["output0"], logits) < 3e-2
