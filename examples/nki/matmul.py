"""One matmul written four ways, each profiled. docs/nki-tutorial.md walks through them.

usage: opentrn exec -- python examples/nki/matmul.py
"""

import nki
import nki.isa as nisa
import nki.language as nl
import numpy as np
from ml_dtypes import bfloat16
from nki.language import NkiTensor

# The largest operands of one nc_matmul: K by M, and K by N.
K = 128
M = 128
N = 512


def new_result(a: NkiTensor, b: NkiTensor) -> NkiTensor:
    return nl.ndarray((a.shape[1], b.shape[1]), a.dtype, nl.shared_hbm)


@nki.jit(platform_target="trn2")
def naive(a: NkiTensor, b: NkiTensor) -> NkiTensor:
    """`a.T @ b` in square tiles, with each partial sum added on the Vector Engine."""
    result = new_result(a, b)
    for m in range(0, a.shape[1], M):
        for n in range(0, b.shape[1], M):
            total = nl.zeros((M, M), nl.float32)
            for k in range(0, a.shape[0], K):
                left = nl.load(a[k : k + K, m : m + M])
                right = nl.load(b[k : k + K, n : n + M])
                nisa.tensor_tensor(total, total, nl.matmul(left, right, transpose_x=True), nl.add)
            nl.store(result[m : m + M, n : n + M], total)
    return result


@nki.jit(platform_target="trn2")
def accumulating(a: NkiTensor, b: NkiTensor) -> NkiTensor:
    """Full-width tiles, summed in PSUM."""
    result = new_result(a, b)
    for m in range(0, a.shape[1], M):
        for n in range(0, b.shape[1], N):
            total = nl.ndarray((M, N), nl.float32, nl.psum)
            for k in range(0, a.shape[0], K):
                left = nl.load(a[k : k + K, m : m + M])
                right = nl.load(b[k : k + K, n : n + N])
                nisa.nc_matmul(total, left, right)
            nl.store(result[m : m + M, n : n + N], nl.copy(total, result.dtype))
    return result


@nki.jit(platform_target="trn2")
def hoisted(a: NkiTensor, b: NkiTensor) -> NkiTensor:
    """Each tile of `b` is loaded once."""
    result = new_result(a, b)
    for n in range(0, b.shape[1], N):
        rights = [nl.load(b[k : k + K, n : n + N]) for k in range(0, a.shape[0], K)]
        for m in range(0, a.shape[1], M):
            total = nl.ndarray((M, N), nl.float32, nl.psum)
            for k, right in zip(range(0, a.shape[0], K), rights, strict=True):
                nisa.nc_matmul(total, nl.load(a[k : k + K, m : m + M]), right)
            nl.store(result[m : m + M, n : n + N], nl.copy(total, result.dtype))
    return result


@nki.jit(platform_target="trn2")
def resident(a: NkiTensor, b: NkiTensor) -> NkiTensor:
    """Both operands are loaded once, in whole rows."""
    result = new_result(a, b)
    slabs = [(nl.load(a[k : k + K]), nl.load(b[k : k + K])) for k in range(0, a.shape[0], K)]
    for m in range(0, a.shape[1], M):
        rows = nl.ndarray((M, b.shape[1]), result.dtype)
        for n in range(0, b.shape[1], N):
            total = nl.ndarray((M, N), nl.float32, nl.psum)
            for left, right in slabs:
                nisa.nc_matmul(total, left[:, m : m + M], right[:, n : n + N])
            nisa.tensor_copy(rows[:, n : n + N], total)
        nl.store(result[m : m + M], rows)
    return result


KERNELS = (naive, accumulating, hoisted, resident)


def main() -> None:
    a, b = np.random.default_rng(0).standard_normal((2, 1024, 1024)).astype(bfloat16)
    expected = a.astype(np.float32).T @ b.astype(np.float32)
    for kernel in KERNELS:
        compiled = kernel.compile(a, b)
        np.testing.assert_allclose(compiled.run().astype(np.float32), expected, rtol=1e-2, atol=1e-2)
        print(f"== {kernel.__name__}\n{compiled.profile()}")


if __name__ == "__main__":
    main()
