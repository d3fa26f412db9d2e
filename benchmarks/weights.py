"""Modelled time on trn2, over the roofline, of one token through a linear layer, by the type and layout of its weights.

usage: python -m benchmarks weights
"""

import tempfile
from pathlib import Path

import jax.numpy as jnp
from jax import Array

from conformance import xla
from conformance.command import compile_hlo, profile
from conformance.workloads import Workload, array

WIDTH = 4096
# trn2 lacks the last.
TYPES = ["bfloat16", "float32", "int8", "float8_e4m3", "float8_e4m3fn"]


def in_out(x: Array, weights: Array) -> Array:
    return x @ weights.astype(x.dtype)


def out_in(x: Array, weights: Array) -> Array:
    return x @ weights.astype(x.dtype).T


def main(folder: Path) -> None:
    xla.start(devices=1)
    for layout, function in {"[in, out]": in_out, "[out, in]": out_in}.items():
        for name in TYPES:
            x = array(1, WIDTH, dtype=jnp.float32 if name == "float32" else jnp.bfloat16)
            workload = Workload(function, [x, array(WIDTH, WIDTH, dtype=name)], 2 * WIDTH * WIDTH)
            modelled = profile(compile_hlo(workload.hlo(), folder))["total_ns"]
            print(f"{layout} {name}: {modelled / workload.least_ns():.2f}x", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
