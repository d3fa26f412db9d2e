"""Time and memory to trace and compile NKI kernels, with no cache, beside JAX on the same matmul.

usage: opentrn exec -- python benchmarks/nki_compile.py
"""

import os
import resource
import runpy
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import nki
import nki.isa as nisa
import nki.language as nl
import numpy as np
from ml_dtypes import bfloat16

EXAMPLES = Path(__file__).parent.parent / "examples" / "nki"


@nki.jit(platform_target="trn2")
def long_kernel(x: nl.NkiTensor, instructions: int) -> nl.NkiTensor:
    """A load, a matmul, an activation, an addition and a store, over and over."""
    result = nl.ndarray(x.shape, x.dtype, nl.shared_hbm)
    for step in range(instructions // 5):
        columns = nl.ds(step % 64 * 128, 128)
        tile = nl.load(x[:, columns])
        product = nl.ndarray((128, 128), nl.float32, nl.psum)
        nisa.nc_matmul(product, tile, tile)
        activated = nl.exp(product, x.dtype)
        nisa.tensor_tensor(activated, activated, tile, nl.add)
        nl.store(result[:, columns], activated)
    return result


def measure(name: str, work: Callable[..., Any], *args: Any) -> None:
    wall = time.perf_counter()
    processor = time.process_time()
    work(*args)
    wall = time.perf_counter() - wall
    processor = time.process_time() - processor
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
    print(f"{name:44} {wall:8.4f} s {processor:8.4f} s of CPU {peak:6} MB peak so far")


def zeros(*shape: int) -> np.ndarray:
    return np.zeros(shape, bfloat16)


def main() -> None:
    os.environ["OPENTRN_CACHE"] = "off"
    matmul = runpy.run_path(str(EXAMPLES / "matmul.py"))["resident"]
    attention = runpy.run_path(str(EXAMPLES / "flash_attention.py"))["flash_attention"]
    square = zeros(2048, 2048)
    heads = zeros(4, 2048, 128)
    measure("matmul, 2048 cubed", matmul.compile, square, square)
    measure("the same again, from the cache", matmul.compile, square, square)
    measure("flash attention, 4 x 2048 x 128, two cores", attention[2].compile, heads, heads, heads)
    for instructions in (10_000, 100_000):
        measure(f"{instructions:,} instructions", long_kernel.compile, zeros(128, 8192), instructions)

    import jax

    jax.config.update("jax_platforms", "cpu")

    def tiled(a: jax.Array, b: jax.Array) -> list[Any]:
        blocks = [(m, n) for m in range(0, 2048, 128) for n in range(0, 2048, 512)]
        return [
            sum(a[k : k + 128, m : m + 128].T @ b[k : k + 128, n : n + 512] for k in range(0, 2048, 128))
            for m, n in blocks
        ]

    jax.devices()
    measure("JAX: only tracing the same tiled matmul", jax.jit(tiled).trace, square, square)


if __name__ == "__main__":
    main()
