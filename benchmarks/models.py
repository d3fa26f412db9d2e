"""Whole models through JAX and torch.compile: agreement with the CPU, compile time, emulation time and modelled time.

usage: python -m benchmarks models [NAME...]

distilgpt2, resnet18, minilm and cnn need torch, transformers and timm; transformer and transformer-on-4 need jax.
"""

import copy
import logging
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from conformance.clock import least, timed
from conformance.command import Failure, profile


class Case(NamedTuple):
    ours: Callable[[], Any]
    cpu: Callable[[], Any]
    agreement: Callable[[Any, Any], tuple[bool, str]]
    """Whether the target is met, and the figure."""


def on_the_chip(function: Any) -> Any:
    import torch

    torch.set_grad_enabled(False)
    return torch.compile(function, backend="opentrn", fullgraph=True)


def distilgpt2() -> Case:
    from torch_generate import NAME, PROMPT, AutoModelForCausalLM, AutoTokenizer, generate, move_to_chip

    model = AutoModelForCausalLM.from_pretrained(NAME)
    prompt = AutoTokenizer.from_pretrained(NAME)(PROMPT, return_tensors="pt")
    ours = copy.deepcopy(model)
    move_to_chip(ours)
    return Case(lambda: generate(ours, prompt), lambda: generate(model, prompt), lambda a, b: (a == b, f"tokens {a}"))


def resnet18() -> Case:
    from torch_classify import load

    def agreement(a: Any, b: Any) -> tuple[bool, str]:
        return a.topk(5).indices.equal(b.topk(5).indices), f"top five; scores within {(a - b).abs().max():.1e}"

    model, batch = load()
    ours = on_the_chip(model)
    return Case(lambda: ours(batch), lambda: model(batch), agreement)


def minilm() -> Case:
    import torch
    from torch_embed import load

    def agreement(a: Any, b: Any) -> tuple[bool, str]:
        cosine = torch.cosine_similarity(a.double(), b.double()).min().item()
        return cosine > 0.9999, f"cosine 1 - {1 - cosine:.1e}"

    embed, batch = load()
    ours = on_the_chip(embed)
    return Case(lambda: ours(**batch), lambda: embed(**batch), agreement)


def same_losses(ours: list[float], expected: list[float]) -> tuple[bool, str]:
    worst = max(abs(a / b - 1) for a, b in zip(ours, expected, strict=True))
    return worst < 0.01, f"losses {ours[0]:.3f} to {ours[-1]:.3f}, within {worst:.1e}"


def cnn() -> Case:
    import torch
    from torch_train_cnn import train

    torch.set_grad_enabled(True)
    return Case(lambda: train("opentrn"), lambda: train(None), same_losses)


def transformer(count: int = 1) -> Case:
    import jax
    from jax_train_transformer import train

    jax.config.update("jax_platforms", "neuron,cpu")
    return Case(lambda: train(jax.devices()[:count]), lambda: train(jax.devices("cpu")[:1]), same_losses)


CASES: dict[str, Callable[[], Case]] = {case.__name__: case for case in (distilgpt2, resnet18, minilm, cnn)}
CASES |= {"transformer": transformer, "transformer-on-4": lambda: transformer(4)}


def measure(name: str, folder: Path, log: list[Any]) -> bool:
    case = CASES[name]()
    got, first = timed(case.ours)
    is_met, figure = case.agreement(got, case.cpu())
    ours, cpu = (least(side).seconds for side in (case.ours, case.cpu))
    print(f"{name}: {'agrees' if is_met else 'DISAGREES'} ({figure})")
    print(f"  first run {first.seconds:.2f} s; then {ours:.3f} s, {ours / cpu:.1f} x the CPU's {cpu:.3f} s")
    for _, graph, compile_seconds in log:
        try:
            modelled = f"{profile(folder / f'{graph}.neff')['total_ns'] / 1e6:.3f} ms"
        except Failure as failure:
            modelled = str(failure)
        print(f"  {graph}: compiled in {compile_seconds:.2f} s; modelled on trn2: {modelled}", flush=True)
    return is_met


class Compilations(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.seen: list[Any] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.seen.append(record.args)


def main() -> bool:
    logger = logging.getLogger("opentrn")
    results = []
    logger.setLevel(logging.INFO)
    for name in sys.argv[1:] or CASES:
        with tempfile.TemporaryDirectory() as folder:
            os.environ.update(OPENTRN_CACHE="off", OPENTRN_SAVE_NEFFS=folder)
            logger.handlers = [handler := Compilations()]
            results.append(measure(name, Path(folder), handler.seen))
    return all(results)


if __name__ == "__main__":
    raise SystemExit(not main())
