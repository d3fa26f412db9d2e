"""Time and memory to trace and compile NKI kernels, with no cache, beside JAX on the same matmul.

An instruction is a statement of the kernel IR. Tracing includes the kernel's own Python, and compiling ends with the
NEFF's bytes. The longest kernel comes last, so the peak of memory is its own.

usage: python -m benchmarks nki-compile [INSTRUCTIONS]
"""

import os
import resource
import sys
from typing import Any

import nki
import nki.isa as nisa
import nki.language as nl
import numpy as np
from flash_attention import flash_attention
from matmul import resident
from ml_dtypes import bfloat16
from opentrn.nki._kernel import Kernel

from conformance.clock import timed


@nki.jit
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


def measure(name: str, kernel: Kernel, *args: Any) -> None:
    link = kernel._link
    tracing = []

    def timed_link(*given: Any) -> Any:
        program, cost = timed(link, *given)
        tracing.append(cost.cpu_seconds)
        return program

    vars(kernel)["_link"] = timed_link
    compiled, (wall, processor) = timed(kernel.compile, *args)
    count = compiled._program.linked.statements
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
    each = f"{processor / count * 1e6:5.2f} us each, {sum(tracing) / count * 1e6:5.2f} of it tracing"
    print(f"{name:42} {count:9,} instructions {wall:7.3f} s, {processor:7.3f} s of CPU, {each}, {peak:5} MiB so far")


def zeros(*shape: int) -> np.ndarray:
    return np.zeros(shape, bfloat16)


def main() -> None:
    os.environ["OPENTRN_CACHE"] = "off"
    square = zeros(2048, 2048)
    heads = zeros(8, 4096, 128)
    measure("matmul, 2048 cubed", nki.jit(resident.func), square, square)
    measure("flash attention, 8 x 4096 x 128, two cores", flash_attention[2], heads, heads, heads)
    for instructions in (100_000, int(sys.argv[1]) if len(sys.argv) > 1 else 2_600_000):
        measure("load, matmul, exp, add, store", nki.jit(long_kernel.func), zeros(128, 8192), instructions)

    import jax

    jax.config.update("jax_platforms", "cpu")

    def tiled(a: jax.Array, b: jax.Array) -> list[Any]:
        blocks = [(m, n) for m in range(0, 2048, 128) for n in range(0, 2048, 512)]
        return [
            sum(a[k : k + 128, m : m + 128].T @ b[k : k + 128, n : n + 512] for k in range(0, 2048, 128))
            for m, n in blocks
        ]

    jax.devices()
    _, cost = timed(jax.jit(tiled).trace, square, square)
    print(f"JAX, only tracing the same tiled matmul: {cost.cpu_seconds:.3f} s of CPU")


if __name__ == "__main__":
    main()
