"""How a warm run's time falls with more threads, on the fast path and in the reference loop.

    opentrn exec -- python benchmarks/threads.py [PROGRAM...]

With no program it takes a bf16 Llama block of 512 tokens and of one, which need jax, and a flash attention kernel for
two cores. The threads double up to the number of CPUs. Each time is the least of a few runs, by the clock, so the
machine has to be quiet.
"""

import os
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import opentrn
from ml_dtypes import bfloat16

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "examples/nki"))

WIDTH = 1024
HIDDEN = 2816
HEADS = 16
SECONDS_EACH = 1.0

Run = Callable[..., object]


def on_made_up_inputs(model: opentrn.Model) -> Run:
    random = np.random.default_rng(0)
    return partial(
        model.run, [(random.random(spec.shape, np.float32) / 32).astype(spec.dtype) for spec in model.inputs]
    )


def loaded(path: str) -> Run:
    return on_made_up_inputs(opentrn.load(path))


def block(tokens: int) -> Run:
    """Its weights are `[out, in]`, as PyTorch keeps them."""
    import jax

    def normed(x: Any) -> Any:
        return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-5)

    def layer(x: Any, query: Any, key: Any, value: Any, out: Any, gate: Any, up: Any, down: Any) -> Any:
        heads = ((normed(x) @ weights.T).reshape(tokens, HEADS, -1) for weights in (query, key, value))
        x += jax.nn.dot_product_attention(*heads, is_causal=True).reshape(x.shape) @ out.T
        return x + (jax.nn.silu(normed(x) @ gate.T) * (normed(x) @ up.T)) @ down.T

    shapes = [(tokens, WIDTH), *[(WIDTH, WIDTH)] * 4, (HIDDEN, WIDTH), (HIDDEN, WIDTH), (WIDTH, HIDDEN)]
    lowered = jax.jit(layer).lower(*(jax.ShapeDtypeStruct(shape, bfloat16) for shape in shapes))
    return on_made_up_inputs(opentrn.compile(lowered.as_text(dialect="hlo")))


def kernel() -> Run:
    from flash_attention import flash_attention

    q, k, v = np.random.default_rng(0).standard_normal((3, 8, 1024, 128)).astype(bfloat16)
    return partial(flash_attention[2].compile(q, k, v).run, check=False)


def least_seconds(run: Run, threads: int) -> float:
    times: list[float] = []
    while len(times) < 4 or sum(times) < SECONDS_EACH:
        start = time.perf_counter()
        run(threads=threads)
        times.append(time.perf_counter() - start)
    return min(times[1:])


def main(*paths: str) -> None:
    usual = {"prefill": partial(block, 512), "decode": partial(block, 1), "flash attention on two cores": kernel}
    programs: dict[str, Any] = {path: partial(loaded, path) for path in paths} or usual
    cpus = len(os.sched_getaffinity(0))
    counts = sorted({min(1 << n, cpus) for n in range(cpus.bit_length() + 1)})
    for name, load in programs.items():
        for way, setting in (("fast path", "1"), ("reference", "0")):
            os.environ["OPENTRN_FAST_PATH"] = setting
            run = load()
            times = {threads: least_seconds(run, threads) for threads in counts}
            cells = (
                f"{threads}: {1e3 * seconds:.2f} ms ({times[1] / seconds:.2f}x)" for threads, seconds in times.items()
            )
            print(f"{name}, {way}, by threads: {', '.join(cells)}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
