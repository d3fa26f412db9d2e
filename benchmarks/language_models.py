"""Warm language models on the neuron device, in bf16 and fp32, beside eager PyTorch on the CPU.

usage: python -m benchmarks language-models [--compiled] [--dtype TYPE] [MODEL...]

It needs torch and transformers, and downloads each model by its name. A prompt is one forward pass of 256 tokens. A
token is the median step of greedy decoding after a prompt of 16, with a static cache. Each is the best of three runs.
"""

import argparse
import copy
import statistics
from collections.abc import Callable
from typing import Any

import torch
from transformers import AutoModelForCausalLM, StaticCache

from conformance.clock import REPEATS, timed, warm

MODELS = ["HuggingFaceTB/SmolLM2-135M", "distilbert/distilgpt2"]
PROMPT_TOKENS = 256
CONTEXT_TOKENS = 16
NEW_TOKENS = 8


def prompt(forward: Callable[..., Any], tokens: torch.Tensor) -> None:
    forward(tokens, use_cache=False, logits_to_keep=1).logits.cpu()


def token_seconds(forward: Callable[..., Any], config: Any, tokens: torch.Tensor) -> float:
    cache = StaticCache(config=config, max_cache_len=CONTEXT_TOKENS + NEW_TOKENS)

    def step(tokens: torch.Tensor) -> torch.Tensor:
        token = forward(tokens, past_key_values=cache, logits_to_keep=1).logits.argmax(-1)
        token.item()
        return token

    tokens = step(tokens)
    steps = []
    for _ in range(NEW_TOKENS):
        tokens, cost = timed(step, tokens)
        steps.append(cost.seconds)
    return statistics.median(steps)


def seconds(model: Any, device: str, is_compiled: bool) -> dict[str, float]:
    model = copy.deepcopy(model).to(device)
    forward = torch.compile(model, backend="neuron", dynamic=False) if is_compiled else model
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(model.config.vocab_size, (1, PROMPT_TOKENS), generator=generator).to(device)
    # The first run compiles.
    _, *token = (token_seconds(forward, model.config, tokens[:, :CONTEXT_TOKENS]) for _ in range(1 + REPEATS))
    return {"prompt": warm(prompt, forward, tokens).seconds, "token": min(token)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--dtype", action="append", help="bfloat16 and float32, unless this is given")
    parser.add_argument("--compiled", action="store_true", help="use torch.compile on the device")
    options = parser.parse_args()
    torch.set_grad_enabled(False)
    for name in options.models:
        for dtype in options.dtype or ["bfloat16", "float32"]:
            model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
            native = seconds(model, "cpu", False)
            for what, ours in seconds(model, "neuron", options.compiled).items():
                times = f"{1e3 * ours:.0f} ms, CPU {1e3 * native[what]:.0f} ms"
                print(f"{name}, {dtype}, a {what}: {times}, {ours / native[what]:.2f}x", flush=True)


if __name__ == "__main__":
    main()
