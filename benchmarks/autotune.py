"""How many variants `autotune` tries in a second, and how its matmul compares with the NKI tutorial's best.

usage: python -m benchmarks autotune SDK_CHECKOUT
"""

import argparse
import os
import runpy
from pathlib import Path

import numpy as np
import opentrn
from ml_dtypes import bfloat16

from conformance.clock import timed

TUTORIAL = "nki/examples/matrix_multiplication/matrix_multiplication_nki_kernels.py"
BLOCKS = [1, 2, 4, 8, 16]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sdk", type=Path, help="a checkout of aws-neuron/aws-neuron-sdk")
    parser.add_argument("--size", type=int, nargs=3, default=[4096, 1024, 2048], metavar=("M", "K", "N"))
    options = parser.parse_args()
    os.environ["OPENTRN_CACHE"] = "off"
    kernel = runpy.run_path(str(options.sdk / TUTORIAL))["nki_matmul_fully_optimized_"]
    m, k, n = options.size
    left, right = (np.random.default_rng(0).standard_normal((k, size)).astype(bfloat16) for size in (m, n))
    expected = left.astype(np.float32).T @ right.astype(np.float32)
    space = {f"TILES_IN_BLOCK_{axis}": BLOCKS for axis in "MNK"}

    tuning, cost = timed(lambda: opentrn.autotune(kernel, space, (left, right), expected=expected))
    compiled = sum(variant.total_ns is not None for variant in tuning.variants)
    print(tuning)
    print(f"{compiled / cost.seconds:.1f} variants a second, of those that compile, with the best one's checked run")
    print(f"{(tuning.best.total_ns or 0) / kernel.profile(left, right).total_ns:.3f}x the tutorial's own parameters")


if __name__ == "__main__":
    main()
