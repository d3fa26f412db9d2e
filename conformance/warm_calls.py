"""A warm call on the emulated chip against the same call on XLA's CPU back end. It runs under `opentrn exec`.

Prints a line of JSON for each workload. XLA is given bf16 and fp32, and its faster time counts.
"""

import json
import sys
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from . import workloads
from .clock import least


def warm_call(
    function: Callable[..., Any], arguments: list[np.ndarray], platform: str
) -> tuple[float, list[np.ndarray]]:
    """Returns the seconds and the results."""
    placed = jax.device_put(arguments, jax.devices(platform)[0])
    jitted = jax.jit(function)
    results = jax.tree.leaves(jax.block_until_ready(jitted(*placed)))
    assert results[0].device.platform == platform
    seconds = least(lambda: jax.block_until_ready(jitted(*placed))).seconds
    return seconds, [np.asarray(result, np.float64) for result in results]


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
        ours, results = warm_call(workload.function, arguments, "neuron")
        narrow_time, narrow_results = warm_call(workload.function, arguments, "cpu")
        wide_time, exact = warm_call(workload.function, wide, "cpu")
        right = error(results, exact) <= 1e-4 + 3 * error(narrow_results, exact)
        row = {"name": name, "group": group, "ours": ours, "xla": min(narrow_time, wide_time), "right": right}
        print(json.dumps(row), flush=True)


if __name__ == "__main__":
    jax.config.update("jax_platforms", "neuron,cpu")
    main(workloads.parse(sys.argv[1]), sys.argv[2])
