"""The jobs of `scaling` that run in Python. Each prints its seconds and the MB that it added, after a small one."""

import sys
import time
from pathlib import Path

# One step of `device`, which is the least that every job can do.
WARM_UP_SIZE = 8


def tracer(instructions: int) -> None:
    import nki

    from benchmarks.nki_compile import long_kernel, zeros

    nki.jit(long_kernel.func).compile(zeros(128, 8192), instructions)


def device(operations: int) -> None:
    """Each step has eight operations, with a number and a view that change."""
    import torch

    table = torch.ones(64, 64, device="neuron")
    x = torch.ones(8, 64, device="neuron")
    for step in range(operations // 8):
        x = (x @ table).mul(1 / (step + 64)).add(table[step % 64]).tanh().neg().exp().abs()
    x.sum().item()


def replays(layers: int) -> None:
    """Of a NEFF that `scaling` has compiled. The second run is recorded, and the later ones replay it."""
    import numpy as np
    import opentrn

    model = opentrn.load(f"{layers}.neff")
    inputs = [np.ones(spec.shape, spec.dtype) for spec in model.inputs]
    for _ in range(5):
        model.run(inputs)


def peak_megabytes() -> float:
    """Not from `getrusage`, which counts the process that started this one too."""
    kibibytes = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
    return int(kibibytes) * 1024 / 1e6


def main(name: str, size: str) -> None:
    job = {"tracer": tracer, "device": device, "replays": replays}[name]
    job(WARM_UP_SIZE)
    before = peak_megabytes()
    start = time.process_time()
    job(int(size))
    print(time.process_time() - start, peak_megabytes() - before)


if __name__ == "__main__":
    main(*sys.argv[1:])
