"""The whole `opentrn profile` process against `opentrn run`, in turns.

python benchmarks/profiler.py NEFF...
"""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from emulator import OPENTRN


def seconds(*arguments: object) -> float:
    start = time.perf_counter()
    subprocess.run([OPENTRN, *map(str, arguments)], stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - start


def main() -> None:
    ratios = []
    with tempfile.TemporaryDirectory() as folder:
        outputs = Path(folder, "out.safetensors")
        for neff in sys.argv[1:] or sys.exit(__doc__):
            commands = [("profile", neff, "--json"), ("run", neff, "--random-inputs", "--outputs", outputs)]
            profile, run = map(min, zip(*([seconds(*command) for command in commands] for _ in range(3)), strict=True))
            ratios.append(profile / run)
            print(f"{Path(neff).name}: profile {profile:.3f} s, run {run:.3f} s, {ratios[-1]:.2f}x")
    print(f"{statistics.geometric_mean(ratios):.2f}x the time of run (geometric mean), at most {max(ratios):.2f}x")


if __name__ == "__main__":
    main()
