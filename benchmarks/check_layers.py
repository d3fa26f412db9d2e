"""The sanitizer beside a plain run on a language model's layers, as a warm call and as a whole process.

usage: python -m benchmarks check-layers [NAME...]

The layers are those of conformance/workloads.py, at a width of 1,024 and 512 tokens. Times are the processor's, on one
thread. The exit status is 1 if a warm check takes over 1.5 times its run.
"""

import os
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

import opentrn

from conformance import workloads
from conformance.clock import Cost, least, warm
from conformance.command import JUDGED, call, compile_hlo, peak_bytes, tensor_bytes

MOST_RATIO = 1.5


def compared(check: Cost, run: Cost) -> str:
    ratio = check.cpu_seconds / run.cpu_seconds
    return f"{1e3 * check.cpu_seconds:.1f} ms / {1e3 * run.cpu_seconds:.1f} ms = {ratio:.2f}x"


def measure(name: str, workload: workloads.Workload, folder: Path) -> float:
    """Returns the ratio of the warm calls."""
    neff = compile_hlo(workload.hlo(), folder)
    model = opentrn.load(neff)
    inputs = workload.arguments()
    warm_check, warm_run = (warm(partial(model.run, inputs, check=check)) for check in (True, False))
    commands = [("check", neff), ("run", neff, "--random-inputs")]
    whole_check, whole_run = (least(partial(call, *words, statuses=JUDGED)) for words in commands)
    check_mb, run_mb = ((peak_bytes(*words, statuses=JUDGED) - tensor_bytes(neff)) / 1e6 for words in commands)
    times = f"warm {compared(warm_check, warm_run)}; whole {compared(whole_check, whole_run)}"
    print(f"{name}: {times}; beyond the tensors {check_mb:.0f} MB / {run_mb:.0f} MB", flush=True)
    return warm_check.cpu_seconds / warm_run.cpu_seconds


def main(*names: str) -> bool:
    os.environ["OPENTRN_THREADS"] = "1"
    warnings.simplefilter("ignore", RuntimeWarning)
    layers = workloads.layers(workloads.LAPTOP)
    if unknown := set(names) - set(layers):
        sys.exit(f"there is no layer {unknown.pop()}: choose from {', '.join(layers)}")
    with tempfile.TemporaryDirectory() as scratch:
        worst = max(measure(name, layers[name], Path(scratch)) for name in names or layers)
    print(f"a warm check takes at most {worst:.2f}x its run")
    return worst <= MOST_RATIO


if __name__ == "__main__":
    sys.exit(not main(*sys.argv[1:]))
