"""What the sanitizer adds to a warm NKI call, beside the same call with OPENTRN_CHECK=0. The aim is at most 1.5x.

usage: python -m benchmarks nki-check
"""

import os
from typing import Any

import numpy as np
from flash_attention import flash_attention
from matmul import KERNELS
from ml_dtypes import bfloat16

from conformance.clock import least, timed


def measure(name: str, kernel: Any, *arguments: np.ndarray) -> None:
    kernel.compile(*arguments)
    os.environ["OPENTRN_CHECK"] = ""
    _, first = timed(kernel, *arguments)
    checked = least(kernel, *arguments)
    tracing = least(kernel.compile, *arguments)
    os.environ["OPENTRN_CHECK"] = "0"
    unchecked = least(kernel, *arguments)
    times = (f"{1e3 * each.seconds:9.1f}" for each in (first, checked, unchecked, tracing))
    print(f"{name:24}", *times, f"{checked.seconds / unchecked.seconds:8.2f}x")


def main() -> None:
    random = np.random.default_rng(0)
    print(f"{'ms':24}", *(f"{title:>9}" for title in ("first", "warm", "unchecked", "tracing", "ratio")))
    for kernel in KERNELS:
        measure(f"matmul, {kernel.__name__}", kernel, *random.standard_normal((2, 1024, 1024)).astype(bfloat16))
    measure("flash attention", flash_attention[2], *random.standard_normal((3, 4, 1024, 128)).astype(bfloat16))


if __name__ == "__main__":
    main()
