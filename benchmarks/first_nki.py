"""The time to trace and compile an instruction of a first-generation kernel, beside the same in the current API.

usage: python -m benchmarks first-nki
"""

import os
from typing import Any

import neuronxcc.nki
import neuronxcc.nki.isa as nisa
import neuronxcc.nki.language as nl

from conformance.clock import timed

from .nki_compile import long_kernel, zeros

INSTRUCTIONS = 50_000


@neuronxcc.nki.jit(platform_target="trn2")
def first_generation(x: Any, instructions: int) -> Any:
    result = nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm)
    p, f = nl.mgrid[0:128, 0:128]
    for step in nl.affine_range(instructions // 5):
        columns = step % 64 * 128 + f
        tile = nl.load(x[p, columns])
        activated = nl.exp(nisa.nc_matmul(tile, tile), dtype=x.dtype)
        activated += tile
        nl.store(result[p, columns], activated)
    return result


if __name__ == "__main__":
    os.environ["OPENTRN_CACHE"] = "off"
    for name, kernel in {"nki": long_kernel, "neuronxcc.nki": first_generation}.items():
        _, cost = timed(kernel.compile, zeros(128, 8192), INSTRUCTIONS)
        print(f"{name:14} {cost.cpu_seconds / INSTRUCTIONS * 1e6:5.1f} us of CPU for each instruction")
