"""What running the vendor's own sort adds to a program of the corpus that calls it 56 times.

usage: python -m benchmarks vendor-sort [EARLIER_OPENTRN]

The time is the processor's, for the whole process. Given the command of release 0.1, which substitutes native code for
the sort, it exits with 1 above three times that one's time.
"""

import json
import sys
import tempfile
from functools import partial
from pathlib import Path

from conformance import corpus
from conformance.clock import least
from conformance.command import COMMAND, call


def measure(command: list[str]) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        report = Path(scratch) / "report.json"
        run = ["run", corpus.HOME / "720f7e8665c4.neff", "--random-inputs", "--threads", 1, "--report", report]
        seconds = least(partial(call, *run, command=command)).cpu_seconds
        print(f"{command[-1]}: {seconds:.2f} s; GPSIMD: {json.loads(report.read_text())['gpsimd']}")
    return seconds


if __name__ == "__main__":
    ours = measure(COMMAND)
    if sys.argv[1:]:
        ratio = ours / measure(sys.argv[1:])
        print(f"{ratio:.2f}x its time")
        sys.exit(ratio > 3)
