"""A whole `opentrn run` of a tiny NEFF, beside a process that does nothing.

usage: python -m benchmarks start-up

Each time is the median of 100, from this process's `fork` to the child's end.
"""

import os
import statistics
import tempfile
from pathlib import Path

from conformance.clock import timed
from conformance.command import COMMAND, EXAMPLES, call


def median_ms(*command: str) -> float:
    runs = [timed(os.spawnvp, os.P_WAIT, command[0], command) for _ in range(100)]
    assert not any(status for status, _ in runs), f"{command} failed"
    return 1000 * statistics.median(cost.seconds for _, cost in runs)


def main(folder: Path) -> None:
    neff = str(folder / "tiny.neff")
    call("asm", EXAMPLES / "vector_add.tasm", "--output", neff)
    ours = median_ms(*COMMAND, "run", neff, "--random-inputs", "--outputs", str(folder / "out.safetensors"))
    empty = median_ms("true")
    print(f"a tiny NEFF: {ours:.1f} ms; an empty process: {empty:.1f} ms ({ours / empty:.1f}x)")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
