"""What running the vendor's own sort adds to a program that calls it 56 times.

python benchmarks/vendor_sort.py [EARLIER_OPENTRN]

The time is the CPU time of the whole process, the best of three. Given the command of release 0.1, which substitutes
native code for the sort, it exits 1 above three times that one's time.
"""

import json
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests/helpers"))
from harness import COMMAND, CORPUS  # type: ignore[import-not-found]  # noqa: E402


def spent() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure(command: list[str], report: Path) -> float:
    times = []
    for _ in range(3):
        start = spent()
        run = ["run", CORPUS / "720f7e8665c4.neff", "--random-inputs", "--threads", "1", "--report", report]
        subprocess.run([*command, *run], check=True, capture_output=True)
        times.append(spent() - start)
    print(f"{command[-1]}: {min(times):.2f} s; GPSIMD: {json.loads(report.read_text())['gpsimd']}")
    return min(times)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        ours = measure(COMMAND, Path(scratch) / "report.json")
        if sys.argv[1:]:
            ratio = ours / measure(sys.argv[1:], Path(scratch) / "report.json")
            print(f"{ratio:.2f}x its time")
            sys.exit(ratio > 3)
