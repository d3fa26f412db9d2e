"""Arithmetic on shapes and strides."""

import operator
from collections.abc import Iterable, Sequence
from functools import lru_cache
from math import gcd, isqrt
from typing import Any

from ._errors import fail

Shape = tuple[int, ...]
Loops = list[tuple[int, int]]
"""Counts and steps, outermost first."""


def integer(value: Any, what: str) -> int:
    try:
        return operator.index(value)
    except TypeError:
        pass
    fail(f"{what} must be an integer that is known while the kernel is traced, not {value!r}")


def as_shape(shape: Any) -> Shape:
    sizes = shape if isinstance(shape, tuple | list) else (shape,)
    return tuple([size if type(size) is int else integer(size, "a size") for size in sizes])


def as_loops(pattern: Any) -> Loops:
    """From a kernel's `[step, count]` pairs."""
    pairs = pattern if isinstance(pattern, tuple | list) else ()
    if not pairs or any(not isinstance(pair, tuple | list) or len(pair) != 2 for pair in pairs):
        fail(f"`pattern` must be a list of [step, count] pairs, not {pattern!r}")
    loops = [(count, step) for step, count in map(as_shape, pairs)]
    if min(loops)[0] < 1:
        fail(f"the counts of {pattern} must be positive")
    return loops


@lru_cache(maxsize=4096)
def dense(shape: Shape, innermost: int = 1) -> Shape:
    steps = []
    for size in reversed(shape):
        steps.append(innermost)
        innermost *= size
    return tuple(steps[::-1])


def merged(loops: Iterable[tuple[int, int]]) -> Loops:
    """The same walk in the fewest loops."""
    result: Loops = []
    for count, step in loops:
        if count == 1:
            continue
        if result and result[-1][1] == count * step:
            result[-1] = (result[-1][0] * count, step)
        else:
            result.append((count, step))
    return result


def reach(loops: Iterable[tuple[int, int]]) -> tuple[int, int]:
    """The lowest and the highest offset of a walk."""
    low = high = 0
    for count, step in loops:
        if step < 0:
            low += (count - 1) * step
        else:
            high += (count - 1) * step
    return low, high


def largest_factor(count: int, most: int) -> int:
    if count <= most:
        return count
    pairs = ((low, count // low) for low in range(1, isqrt(count) + 1) if count % low == 0)
    return max(factor for pair in pairs for factor in pair if factor <= most)


def matched(first: Loops, second: Loops) -> list[tuple[int, int, int]] | None:
    """One nest, with a count and two steps for each loop, that makes both walks. `None` if they do not divide."""
    first = list(first)
    second = list(second)
    nest = []
    while first and second:
        common = gcd(first[-1][0], second[-1][0])
        if common == 1:
            return None
        nest.append((common, first[-1][1], second[-1][1]))
        for loops in (first, second):
            count, step = loops.pop()
            if count > common:
                loops.append((count // common, step * common))
    return nest[::-1]


def regrouped(shape: Sequence[int], steps: Sequence[int], wanted: Sequence[int]) -> Shape | None:
    """Steps with which `wanted` makes the same walk, if there are any."""
    loops = merged(zip(shape, steps, strict=True))
    result = []
    inner = 1
    for size in reversed(wanted):
        if size == 1:
            result.append(inner)
            continue
        count, step = loops.pop()
        if count % size:
            return None
        result.append(step)
        inner = step * size
        if count > size:
            loops.append((count // size, inner))
    return tuple(result[::-1])


def inferred(shape: Any, total: int) -> Shape:
    """Fills in one -1, and checks the product."""
    shape = as_shape(shape)
    known = 1
    for size in shape:
        known *= size if size != -1 else 1
    if shape.count(-1) == 1 and known > 0 and total % known == 0:
        shape = tuple(total // known if size == -1 else size for size in shape)
        known = total
    if known != total or min(shape, default=1) < 1:
        fail(f"{total} elements cannot take the shape {shape}")
    return shape
