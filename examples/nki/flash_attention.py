"""Flash attention: softmax(q k^T / sqrt(d)) v, with a running maximum and sum in place of the whole score matrix.

usage: opentrn exec -- python examples/nki/flash_attention.py
"""

import nki
import nki.isa as nisa
import nki.language as nl
import numpy as np
from ml_dtypes import bfloat16
from nki.language import NkiTensor

QUERIES = 128
KEYS = 512
# Far below any score, and finite so that a difference of two is not NaN.
MASKED = -1e30


def attend(q: NkiTensor, k: NkiTensor, v: list[NkiTensor], first_query: int, causal: bool) -> NkiTensor:
    """One tile of queries against all the keys. `q` and `k` have the head's dimension on the partitions."""
    depth, rows = q.shape
    scale = depth**-0.5
    largest = nl.full((rows, 1), MASKED, nl.float32)
    total = nl.zeros((rows, 1), nl.float32)
    result = nl.zeros((rows, depth), nl.float32)
    end = min(k.shape[1], first_query + rows) if causal else k.shape[1]
    for first_key in range(0, end, KEYS):
        scores = nl.matmul(q, k[:, first_key : min(first_key + KEYS, end)], transpose_x=True)
        columns = scores.shape[1]
        if causal and first_key + columns > first_query:
            scores = nl.copy(scores)
            nisa.affine_select(scores, [[-1, columns]], 1, scores, MASKED, nl.greater_equal, first_query - first_key)

        # What was summed under the old maximum shrinks by `decay`.
        previous = largest
        largest = nl.maximum(largest, nl.max(scores, 1))
        shift = nl.multiply(largest, -scale)
        decay = nl.ndarray((rows, 1), nl.float32)
        added = nl.ndarray((rows, 1), nl.float32)
        weights = nl.ndarray((rows, columns), q.dtype)
        nisa.activation(decay, nl.exp, previous, shift, scale)
        nisa.activation_reduce(weights, nl.exp, scores, nl.add, added, shift, scale)
        nisa.scalar_tensor_tensor(total, total, nl.multiply, decay, nl.add, added)

        # The matmul with v contracts over keys, so they must move to the partitions.
        update = nl.ndarray((rows, depth), nl.float32, nl.psum)
        for key in range(0, columns, 128):
            by_key = nl.copy(nl.transpose(weights[:, key : key + 128]))
            nisa.nc_matmul(update, by_key, v[(first_key + key) // 128][: by_key.shape[0]])
        nisa.scalar_tensor_tensor(result, result, nl.multiply, decay, nl.add, update)
    normalised = nl.ndarray(result.shape, q.dtype)
    nisa.tensor_scalar(normalised, result, nl.multiply, nl.reciprocal(total))
    return normalised


@nki.jit(platform_target="trn2")
def flash_attention(q: NkiTensor, k: NkiTensor, v: NkiTensor, causal: bool = True) -> NkiTensor:
    """Each argument is (heads, sequence, depth), with a depth of at most 128. Two cores share the heads."""
    heads, length, _ = q.shape
    result = nl.ndarray(q.shape, q.dtype, nl.shared_hbm)
    for head in range(nl.program_id(), heads, nl.num_programs()):
        keys = nl.load_transpose2d(k[head])
        values = [nl.load(v[head, first : first + 128]) for first in range(0, v.shape[1], 128)]
        for first in range(0, length, QUERIES):
            queries = nl.load_transpose2d(q[head, first : first + QUERIES])
            nl.store(result[head, first : first + QUERIES], attend(queries, keys, values, first, causal))
    return result


def reference(q: np.ndarray, k: np.ndarray, v: np.ndarray, causal: bool = True) -> np.ndarray:
    q, k, v = (each.astype(np.float64) for each in (q, k, v))
    scores = q @ k.swapaxes(1, 2) / np.sqrt(q.shape[2])
    if causal:
        scores = np.where(np.tri(*scores.shape[1:], dtype=np.bool_), scores, -np.inf)
    weights = np.exp(scores - scores.max(2, keepdims=True))
    return weights / weights.sum(2, keepdims=True) @ v


def main() -> None:
    q, k, v = np.random.default_rng(0).standard_normal((3, 4, 1024, 128)).astype(bfloat16)
    compiled = flash_attention[2].compile(q, k, v)
    print(f"largest error against NumPy: {np.abs(compiled.run() - reference(q, k, v)).max():.1e}")
    print(compiled.check())
    print(compiled.profile())


if __name__ == "__main__":
    main()
