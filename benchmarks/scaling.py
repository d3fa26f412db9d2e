"""How time and memory grow when a job is ten times as large.

usage: python -m benchmarks scaling [JOB...]

Times are the processor's, on one thread unless a line says otherwise. A command is measured as a whole process, and a
job in Python without its imports. `bundles` needs the corpus, and `device` needs PyTorch.
"""

import contextlib
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import gpsimd  # type: ignore[import-not-found]
import numpy as np
from harness import CORPUS, members  # type: ignore[import-not-found]
from safetensors.numpy import save_file

from benchmarks import _scaling_files as files
from benchmarks._scaling_python import WARM_UP_SIZE
from conformance.clock import least
from conformance.command import call, peak_bytes

# Each has a name, its seconds and its peak MB.
Costs = Iterator[tuple[str, float, float]]


def cost(name: str, *arguments: object, status: int = 0) -> tuple[str, float, float]:
    seconds = least(partial(call, *arguments, statuses=[status])).cpu_seconds
    return name, seconds, peak_bytes(*arguments, statuses=[status]) / 1e6


def of_graph(text: str, cores: int = 1) -> Costs:
    Path("graph.hlo").write_text(text)
    yield cost("compile", "compile", "graph.hlo", "--target", "trn2", "--lnc", cores, "--output", "graph.neff")
    # The run stops, as a faulty one, at its second instruction.
    yield cost("load", "run", "graph.neff", "--random-inputs", "--max-steps", 1, status=1)
    yield cost("run", "run", "graph.neff", "--random-inputs")
    yield cost("run, 2 threads", "run", "graph.neff", "--random-inputs", "--threads", 2)
    yield cost("check", "check", "graph.neff")
    yield cost("profile", "profile", "graph.neff")


def bundles(length: int) -> Costs:
    """The vendor's own sort, on all eight cores."""
    held = members(CORPUS / "1663a7a38ff4.neff")
    libraries = [Path(f"{core}.so") for core in range(8)]
    for core, path in enumerate(libraries):
        path.write_bytes(held[f"sg00/libbuiltincustomop_cpu{core}.stripped.so"])
    keys = np.random.default_rng(0).standard_normal((1, length), np.float32)
    inputs = [keys, np.arange(length, dtype=np.int32)[None], np.array([0], np.int32), np.array([1], np.int32)]
    program = gpsimd.program(libraries, "partial_sort_multicore_compute", inputs, [np.stack([keys, keys])])
    save_file({f"x{n}": each for n, each in enumerate(inputs)}, "in.safetensors")
    yield cost("run", "run", program, "--inputs", "in.safetensors")
    yield cost("check", "check", program, "--inputs", "in.safetensors")


def shards(tensors: int) -> Costs:
    Path("weights.tasm").write_text(files.taking_weights(tensors))
    files.save_checkpoint(Path("."), tensors)
    yield cost("run", "run", "weights.tasm", "--inputs", "model.safetensors.index.json")


def torchscript(weights: int) -> Costs:
    Path("weights.tasm").write_text(files.taking_weights(weights))
    call("asm", "weights.tasm", "--output", "weights.neff")
    files.save_torchscript(Path("model.pt"), Path("weights.neff").read_bytes(), weights)
    yield cost("run", "run", "model.pt")
    yield cost("compile", "compile", "model.pt", "--output", "whole.neff")


def textproto(instructions: int) -> Costs:
    Path("graph.textproto").write_text(files.textproto(instructions))
    yield cost("compile", "compile", "graph.textproto", "--output", "graph.neff")


def in_python(name: str, size: int) -> Costs:
    seconds, added = call(name, size, command=[sys.executable, "-m", "benchmarks._scaling_python"]).split()
    yield "added", float(seconds), float(added)


def replayed(layers: int) -> Costs:
    for count in WARM_UP_SIZE, layers:
        Path("graph.hlo").write_text(files.stack(count, 8, alike=False))
        call("compile", "graph.hlo", "--target", "trn2", "--output", f"{count}.neff")
    yield from in_python("replays", layers)


# Each job's usual size, and what that counts.
JOBS: dict[str, tuple[int, str, Callable[[int], Costs]]] = {
    "layers": (40, "layers that are alike", lambda n: of_graph(files.stack(n, 512))),
    "unlike-layers": (40, "layers that differ", lambda n: of_graph(files.stack(n, 512, alike=False))),
    "rows": (8192, "rows", lambda n: of_graph(files.stack(2, n))),
    "loop": (50, "iterations of a loop", lambda n: of_graph(files.stack(4, 128, steps=n))),
    "two-cores": (40, "layers that differ, on two cores", lambda n: of_graph(files.stack(n, 512, alike=False), 2)),
    "two-cores-rows": (8192, "rows on two cores", lambda n: of_graph(files.stack(2, n), 2)),
    "attention": (768, "tokens, which is 100 times the work", lambda n: of_graph(files.attention(n))),
    "sort": (12_800, "elements in each of 8 rows", lambda n: of_graph(files.sort(n))),
    "top-k": (25_600, "elements in each of 8 rows, k=50", lambda n: of_graph(files.top_k(n, 50))),
    "k": (50, "of 32,000 elements in each of 8 rows", lambda n: of_graph(files.top_k(32_000, n))),
    "replays": (100, "layers that differ, in five runs of one model", replayed),
    "bundles": (10_000, "elements", bundles),
    "shards": (2000, "tensors, 20 in a file", shards),
    "torchscript": (2000, "weights", torchscript),
    "textproto": (1000, "instructions", textproto),
    "tracer": (20_000, "instructions", partial(in_python, "tracer")),
    "device": (2000, "eager operations", partial(in_python, "device")),
}


def main(names: list[str]) -> None:
    os.environ.update(OPENTRN_THREADS="1", OMP_NUM_THREADS="1", OPENTRN_CACHE="off")
    for name in names or JOBS:
        size, unit, job = JOBS[name]
        print(f"{name}: {size:,} to {10 * size:,} {unit}")
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            usual = list(job(size))
            for (command, seconds, peak), (_, usual_seconds, usual_peak) in zip(job(10 * size), usual, strict=True):
                times = seconds / usual_seconds
                memory = max(peak, 1) / max(usual_peak, 1)
                print(f"  {command:14} {seconds:6.2f} s ({times:5.1f}x) {peak:6.0f} MB ({memory:4.1f}x)", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
