"""Generates text on the emulated chip with a language model from Hugging Face, and compares it with the CPU's.

python examples/torch_generate.py [MODEL] [PROMPT]
"""

import sys
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

NAME = "distilbert/distilgpt2"
PROMPT = "The history of the computer begins with"
TOKENS = 20


def generate(model: Any, prompt: Any) -> list[int]:
    """A static KV cache keeps the shapes fixed: there is one graph for the prompt, and one for every later token."""
    settings = {
        "max_new_tokens": TOKENS,
        "min_new_tokens": TOKENS,
        "do_sample": False,
        "cache_implementation": "static",
    }
    return model.generate(**prompt, **settings)[0, -TOKENS:].tolist()


def move_to_chip(model: Any) -> None:
    model.forward = torch.compile(model.forward, backend="opentrn", fullgraph=True, dynamic=False)


if __name__ == "__main__":
    name, text = [*sys.argv[1:], *[NAME, PROMPT][len(sys.argv) - 1 :]]
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    prompt = tokenizer(text, return_tensors="pt")
    expected = generate(model, prompt)
    move_to_chip(model)
    ours = generate(model, prompt)
    print(f"{text}{tokenizer.decode(ours)}\nthe same {TOKENS} tokens as on the CPU: {ours == expected}")
    raise SystemExit(ours != expected)
