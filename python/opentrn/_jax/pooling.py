"""The gradient of max and min pooling on sharded arrays.

XLA's partitioner misplaces the halo of a `select-and-scatter` whose windows cross from one device to the next, and the
result is wrong, on the CPU too. So on several devices the operation is spelled out in slices and pads, one for each
position in a window, which the partitioner shares rightly.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax


def scatter_to_chosen(
    source: Array,
    operand: Array,
    *,
    select_prim: Any,
    window_dimensions: Sequence[int],
    window_strides: Sequence[int],
    padding: Sequence[tuple[int, int]],
) -> Array:
    """Adds each element of `source` where its window of `operand` has the element that `select_prim` keeps."""
    if source.size == 0:
        return jnp.zeros_like(operand)
    zero = jnp.zeros((), operand.dtype)
    edges = [(low, high, 0) for low, high in padding]
    padded = lax.pad(operand, zero, edges)
    is_real = lax.pad(jnp.ones_like(operand, bool), False, edges)
    spans = [(count - 1) * stride + 1 for count, stride in zip(source.shape, window_strides, strict=True)]
    starts = [*itertools.product(*map(range, window_dimensions))]

    best = jnp.zeros_like(source)
    chosen = jnp.full_like(source, -1, "int32")
    for position, start in enumerate(starts):
        limit = [first + span for first, span in zip(start, spans, strict=True)]
        candidate = lax.slice(padded, start, limit, window_strides)
        wins = lax.slice(is_real, start, limit, window_strides) & ((chosen < 0) | ~select_prim.bind(best, candidate))
        best = jnp.where(wins, candidate, best)
        chosen = jnp.where(wins, position, chosen)

    # The padding is cut off afterwards, because a pad with a negative edge and gaps aborts the partitioner.
    total = jnp.zeros_like(padded)
    for position, start in enumerate(starts):
        axes = zip(start, spans, window_strides, padded.shape, strict=True)
        spread = [(first, size - first - span, stride - 1) for first, span, stride, size in axes]
        total += lax.pad(jnp.where(chosen == position, source, zero), zero, spread)
    return total[tuple(slice(low, low + size) for (low, _), size in zip(padding, operand.shape, strict=True))]
