"""Modelled times on trn2 of plain JAX, beside nki-library's hand-written kernels for the same shapes.

usage: python -m benchmarks against-library CHECKOUT [--only TEXT] [--lnc 2] [--keep DIR]

CHECKOUT is a clone of aws-neuron/nki-library. Its kernels are traced, which runs their Python, but never executed.
Both sides take and give the same layouts. The exit status is 1 if plain JAX takes over 1.1 times a kernel's time.
"""

import argparse
import importlib
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import opentrn.nki as nki

from conformance import workloads
from conformance.command import call, profile

MOST_RATIO = 1.1


class Case(NamedTuple):
    name: str
    arrays: list[np.ndarray]
    plain: Callable[..., Any]
    kernel: Callable[..., Any]
    """Takes the number of cores and the arrays, and gives the compiled kernel."""


def library(module: str) -> Any:
    return importlib.import_module(f"nkilib.core.{module}")


def compiled(function: Any, cores: int, *arguments: Any, **options: Any) -> Any:
    return nki.jit(function, platform_target="trn2")[cores].compile(*arguments, **options)


def library_mlp(cores: int, *arrays: np.ndarray) -> Any:
    """Calls the two kernels that `mlp.py` chooses between, since that file has a syntax error at d2ad3a5."""
    parameters = library("mlp.mlp_parameters")

    def mlp(x: Any, gate: Any, up: Any, down: Any) -> Any:
        tiling = {"use_tkg_gate_up_proj_column_tiling": True, "use_tkg_down_proj_column_tiling": True}
        wanted = parameters.MLPParameters(x, gate, up, down, **tiling)
        result = nki.language.ndarray(x.shape, x.dtype, buffer=nki.language.shared_hbm)
        if parameters.is_mlp_tkg(wanted):
            manager = library("utils.allocator").SbufManager(0, 200 * 1024, library("utils.logging").Logger("mlp"))
            library("mlp.mlp_tkg.mlp_tkg").mlp_tkg(wanted, result, None, sbm=manager)
        else:
            library("mlp.mlp_cte.mlp_cte").mlp_cte(wanted, result, None)
        return result

    return compiled(mlp, cores, *arrays)


def plain_attention(q: Any, k: Any, v: Any, causal: bool) -> Any:
    """Heads come first, and each head of `k` and `v` serves several of `q`."""
    _, tokens, size = q.shape
    grouped = q.reshape(len(k), -1, tokens, size)
    scores = jnp.einsum("grtd,gsd->grts", grouped, k, preferred_element_type=np.float32) * np.float32(size**-0.5)
    if causal:
        scores = jnp.where(jnp.tri(tokens, dtype=bool), scores, -np.inf)
    return jnp.einsum("grts,gsd->grtd", jax.nn.softmax(scores).astype(q.dtype), v).reshape(q.shape)


def library_attention(cores: int, q: np.ndarray, k: np.ndarray, v: np.ndarray, causal: bool) -> Any:
    kernel = library("attention.attention_cte").attention_cte
    return compiled(kernel, cores, q, k, v, scale=q.shape[-1] ** -0.5, causal_mask=causal, tp_k=True)


def library_top_k(cores: int, x: np.ndarray, k: int) -> Any:
    module = library("topk.rotational_topk")
    wanted = module.create_topk_config(
        inp_shape=x.shape, inp_dtype=nki.language.float32, k=k, sorted=True, num_programs=cores
    )
    config = module.create_rotational_topk_config(inp_shape=x.shape, topk_config=wanted)
    try:
        return compiled(module.rotational_topk, config.n_prgs, x, module.prepare_rotational_constants(config))
    finally:
        module.cleanup_rotational_constants()


def cases() -> Iterator[Case]:
    def zeros(*shapes: tuple[int, ...], dtype: Any = jnp.bfloat16) -> list[np.ndarray]:
        return [np.zeros(shape, dtype) for shape in shapes]

    # One rank's share of Llama 3 8B on 8 and 16 ranks, and of 70B on 32. The library has no room for wider ones.
    for width, hidden in [(4096, 1792), (4096, 896), (8192, 896)]:
        for tokens in [1, 16, 512, 2048]:
            arrays = zeros((1, tokens, width), (width, hidden), (width, hidden), (hidden, width))
            yield Case(f"mlp {tokens}x{width}x{hidden}", arrays, workloads.mlp, library_mlp)
    for heads, kv_heads, tokens, size in [(8, 2, 2048, 128), (4, 1, 4096, 128), (8, 8, 1024, 64)]:
        for causal in [False, True]:
            yield Case(
                f"attention{'-causal' * causal} {heads}/{kv_heads}x{tokens}x{size}",
                zeros((heads, tokens, size), (kv_heads, tokens, size), (kv_heads, tokens, size)),
                partial(plain_attention, causal=causal),
                partial(library_attention, causal=causal),
            )
    for rows, vocabulary, k in [(8, 128256, 50), (1, 32000, 256), (32, 16032, 64), (128, 4096, 8)]:
        yield Case(
            f"top-k {k} of {rows}x{vocabulary}",
            zeros((rows, vocabulary), dtype=np.float32),
            partial(jax.lax.top_k, k=k),
            partial(library_top_k, k=k),
        )


def compare(case: Case, cores: int, folder: Path) -> float:
    stem = "".join(letter if letter.isalnum() else "-" for letter in case.name)
    graph = folder / f"{stem}.hlo"
    plain = folder / f"{stem}.jax.neff"
    written = folder / f"{stem}.library.neff"
    shapes = [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in case.arrays]
    graph.write_text(jax.jit(case.plain).trace(*shapes).lower(lowering_platforms=("cpu",)).as_text(dialect="hlo"))
    call("compile", graph, "--target", "trn2", "--lnc", cores, "--output", plain)
    case.kernel(cores, *case.arrays).save(written)
    ours, theirs = (profile(neff)["total_ns"] / 1000 for neff in (plain, written))
    print(f"{case.name:36} JAX {ours:8.1f} us   library {theirs:8.1f} us   {ours / theirs:5.2f}x", flush=True)
    return ours / theirs


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--only", default="", help="the cases whose names hold this text")
    parser.add_argument("--lnc", type=int, choices=[1, 2], default=1, help="the cores that both sides use")
    parser.add_argument("--keep", type=Path, help="an existing folder for the graphs and the NEFFs")
    options = parser.parse_args()
    source = options.checkout / "src" / "nkilib_src"
    if not (source / "nkilib").is_dir():
        parser.error(f"{options.checkout} has no src/nkilib_src/nkilib: name a clone of aws-neuron/nki-library")
    chosen = [case for case in cases() if options.only in case.name]
    if not chosen:
        parser.error(f"no case has {options.only!r} in its name")
    sys.path.insert(0, str(source))
    sys.dont_write_bytecode = True
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as scratch:
        worst = max(compare(case, options.lnc, options.keep or Path(scratch)) for case in chosen)
    print(f"at most {worst:.2f}x the library's modelled time")
    return int(worst > MOST_RATIO)


if __name__ == "__main__":
    sys.exit(main())
