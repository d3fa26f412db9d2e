"""The emulator's start-up time and peak memory.

python benchmarks/emulator.py [NEFF...]

Start-up is a whole `opentrn run` of a tiny NEFF, beside a process that does nothing. Memory is the peak resident size
less the program's inputs and outputs, for each NEFF given.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
OPENTRN = os.environ.get("OPENTRN", str(ROOT / "target/release/opentrn"))


def measure(*command: object) -> tuple[float, int]:
    """Seconds and peak bytes."""
    start = time.perf_counter()
    _, status, usage = os.wait4(os.spawnvp(os.P_NOWAIT, str(command[0]), [str(word) for word in command]), 0)
    if status:
        sys.exit(f"failed: {command}")
    return time.perf_counter() - start, usage.ru_maxrss * 1024


def start_up(folder: Path) -> None:
    neff = folder / "tiny.neff"
    outputs = folder / "out.safetensors"
    measure(OPENTRN, "asm", ROOT / "examples/vector_add.tasm", "--output", neff)
    commands = [(OPENTRN, "run", neff, "--random-inputs", "--outputs", outputs), ("true",)]
    ours, empty = (statistics.median(measure(*command)[0] for _ in range(100)) for command in commands)
    print(f"a tiny NEFF: {1e3 * ours:.1f} ms; an empty process: {1e3 * empty:.1f} ms ({ours / empty:.1f}x)")


def memory(neff: str, folder: Path) -> tuple[int, int, str]:
    sizes = json.loads(subprocess.check_output([OPENTRN, "inspect", neff, "--json"]))["memory"]
    tensors = sizes["inputs"] + sizes["outputs"]
    _, peak = measure(OPENTRN, "run", neff, "--random-inputs", "--outputs", folder / "out.safetensors")
    return peak - tensors, tensors, Path(neff).name


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        start_up(Path(name))
        results = sorted((memory(neff, Path(name)) for neff in sys.argv[1:]), reverse=True)
    for extra, tensors, neff in results[:5] + sorted(results[5:], key=lambda result: result[1])[-1:]:
        print(f"{neff}: {tensors / 1e6:.0f} MB of tensors, and {extra / 1e6:.0f} MB more")


if __name__ == "__main__":
    main()
