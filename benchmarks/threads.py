"""How a warm run's time falls with more threads, on the fast path and in the reference loop.

usage: python -m benchmarks threads [PROGRAM...]

With no program it takes the layers `prefill` and `decode` of conformance/workloads.py, and a flash attention kernel for
two cores. The threads double up to the number of CPUs. Times are by the clock.
"""

import os
import sys
from collections.abc import Callable
from functools import partial

import numpy as np
import opentrn
from flash_attention import flash_attention
from ml_dtypes import bfloat16

from conformance import workloads
from conformance.clock import warm

Run = Callable[..., object]


def loaded(path: str) -> Run:
    model = opentrn.load(path)
    rng = np.random.default_rng(0)
    return partial(model.run, [(rng.random(spec.shape, np.float32) / 32).astype(spec.dtype) for spec in model.inputs])


def layer(name: str) -> Run:
    workload = workloads.layers(workloads.LAPTOP)[name]
    return partial(opentrn.compile(workload.hlo()).run, workload.arguments())


def kernel() -> Run:
    q, k, v = np.random.default_rng(0).standard_normal((3, 8, 1024, 128)).astype(bfloat16)
    return partial(flash_attention[2].compile(q, k, v).run, check=False)


def main(*paths: str) -> None:
    programs: dict[str, Callable[[], Run]] = {path: partial(loaded, path) for path in paths}
    if not programs:
        programs = {name: partial(layer, name) for name in ("prefill", "decode")}
        programs["flash attention on two cores"] = kernel
    cpus = len(os.sched_getaffinity(0))
    counts = sorted({min(1 << n, cpus) for n in range(cpus.bit_length() + 1)})
    for name, load in programs.items():
        for way, setting in (("fast path", "1"), ("reference", "0")):
            os.environ["OPENTRN_FAST_PATH"] = setting
            run = load()
            times = {threads: warm(partial(run, threads=threads)).seconds for threads in counts}
            cells = (f"{threads}: {1e3 * each:.2f} ms ({times[1] / each:.2f}x)" for threads, each in times.items())
            print(f"{name}, {way}, by threads: {', '.join(cells)}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
