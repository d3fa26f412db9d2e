"""One NKI kernel inside `jax.jit` and inside `torch.compile`. Run it with `jax` or `torch` as its argument."""

import sys
from typing import Any

import nki
import nki.isa as nisa
import nki.language as nl


@nki.jit
def scaled_product(x: Any, w: Any, scale: float) -> Any:
    """`scale * x.T @ w`, for matrices that fit one tile."""
    left, right = (nl.ndarray(each.shape, dtype=each.dtype, buffer=nl.sbuf) for each in (x, w))
    nisa.dma_copy(dst=left, src=x)
    nisa.dma_copy(dst=right, src=w)
    shape = (x.shape[1], w.shape[1])
    product = nl.ndarray(shape, dtype=nl.float32, buffer=nl.psum)
    nisa.nc_matmul(dst=product, stationary=left, moving=right)
    scaled = nl.ndarray(shape, dtype=x.dtype, buffer=nl.sbuf)
    nisa.tensor_scalar(dst=scaled, data=product, op0=nl.multiply, operand0=scale)
    result = nl.ndarray(shape, dtype=x.dtype, buffer=nl.shared_hbm)
    nisa.dma_copy(dst=result, src=scaled)
    return result


if __name__ == "__main__":
    if sys.argv[1:] == ["torch"]:
        import torch

        compiled = torch.compile(lambda x: scaled_product(x + 1, x, 0.5).sum(), backend="opentrn", fullgraph=True)
        print(compiled(torch.ones(8, 4)))
    else:
        import jax

        jax.config.update("jax_platforms", "neuron")
        print(jax.jit(lambda x: scaled_product(x + 1, x, 0.5).sum())(jax.numpy.ones((8, 4))))
