"""Embeds sentences on the emulated chip with a model from Hugging Face, and compares the result with the CPU's.

python examples/torch_embed.py [MODEL]
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
from transformers import AutoModel, AutoTokenizer

NAME = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = ["The chip is emulated.", "A compiler turns a graph into instructions for five engines.", "It rained."]


def load(name: str = NAME) -> tuple[Callable[..., torch.Tensor], Any]:
    model = AutoModel.from_pretrained(name, dtype="float32")

    def embed(**batch: torch.Tensor) -> torch.Tensor:
        mask = batch["attention_mask"][..., None]
        return torch.nn.functional.normalize((model(**batch).last_hidden_state * mask).sum(1))

    return embed, AutoTokenizer.from_pretrained(name)(SENTENCES, padding=True, return_tensors="pt")


if __name__ == "__main__":
    embed, batch = load(*sys.argv[1:])
    with torch.no_grad():
        ours = torch.compile(embed, backend="opentrn", fullgraph=True, options={"auto_cast": "none"})(**batch)
        cosine = torch.cosine_similarity(ours.double(), embed(**batch).double()).min().item()
    print(f"the least cosine with the CPU's embeddings is {cosine:.12f}")
    raise SystemExit(cosine <= 0.9999)
