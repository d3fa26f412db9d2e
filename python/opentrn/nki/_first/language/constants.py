"""The limits of the chip and of its types."""

from typing import Any

import numpy as np

from ... import language as nl
from .._types import as_dtype

tile_size = nl.tile_size
sbuf_min_align = tile_size.sbuf_min_align
psum_min_align = tile_size.psum_min_align


class fp32:
    """Constants of fp32."""

    min = float(np.finfo(np.float32).min)


class bfp16:
    """Constants of bf16. The vendor's `min` has the bits 0xff80."""

    min = -float("inf")


def sizeinbytes(dtype: Any) -> int:
    """The size of one element."""
    return as_dtype(dtype).itemsize
