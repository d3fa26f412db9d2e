"""Strides of arrays on the host."""


def dense(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Those of a row-major array, in elements."""
    strides = []
    stride = 1
    for size in reversed(shape):
        strides.append(stride)
        stride *= size
    return tuple(strides[::-1])
