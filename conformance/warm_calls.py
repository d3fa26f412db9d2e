"""A warm call on the emulated chip against the same call on XLA's CPU back end. It runs under `opentrn exec`.

Prints a line of JSON for each workload. XLA is given bf16 and fp32, and its faster time counts.
"""

import json
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from . import workloads


def best_time(
    function: Callable[..., Any], arguments: list[np.ndarray], platform: str
) -> tuple[float, list[np.ndarray]]:
    placed = jax.device_put(arguments, jax.devices(platform)[0])
    times: list[float] = []
    jitted = jax.jit(function)
    while len(times) < 3 or (len(times) < 20 and sum(times[1:]) < 0.5):
        start = time.perf_counter()
        results = jax.tree.leaves(jax.block_until_ready(jitted(*placed)))
        times.append(time.perf_counter() - start)
    assert results[0].device.platform == platform
    return min(times[1:]), [np.asarray(r, np.float64) for r in results]


def error(results: list[np.ndarray], expected: list[np.ndarray]) -> float:
    return float(np.max([np.linalg.norm(r - e) / np.linalg.norm(e) for r, e in zip(results, expected, strict=True)]))


def main(size: workloads.Size, only: str) -> None:
    layers = workloads.layers(size)
    for name, workload in (layers | workloads.operations(size)).items():
        group = "layers" if name in layers else "operations"
        if not name.startswith(only) and group != only:
            continue
        arguments = workload.arguments()
        wide = [a.astype(np.float32) if a.dtype == workloads.BF16 else a for a in arguments]
        ours, results = best_time(workload.function, arguments, "neuron")
        narrow_time, narrow_results = best_time(workload.function, arguments, "cpu")
        wide_time, exact = best_time(workload.function, wide, "cpu")
        right = error(results, exact) <= 1e-4 + 3 * error(narrow_results, exact)
        row = {"name": name, "group": group, "ours": ours, "xla": min(narrow_time, wide_time), "right": right}
        print(json.dumps(row), flush=True)


if __name__ == "__main__":
    jax.config.update("jax_platforms", "neuron,cpu")
    main(workloads.parse(sys.argv[1]), sys.argv[2])
