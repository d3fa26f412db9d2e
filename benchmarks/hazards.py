"""Which conflicts within one engine or queue the given programs wait for.

python benchmarks/hazards.py NEFF...

This is the evidence for the rule in docs/check.md. A program that does not run on made-up inputs is left out.
"""

import collections
import json
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
OPENTRN = os.environ.get("OPENTRN", str(ROOT / "target/release/opentrn"))
WINDOW = 8


def main() -> None:
    rows: dict[tuple[str, str], list[int]] = collections.defaultdict(lambda: [0, 0, 0, 0])
    programs = 0
    for neff in sys.argv[1:]:
        done = subprocess.run([OPENTRN, "check", neff, "--count-hazards"], capture_output=True, check=False)
        programs += done.returncode == 0
        for each in json.loads(done.stdout or "[]"):
            row = rows["registers" if each["memory"] == "registers" else each["actor"], each["hazard"]]
            column = 2 * (each["distance"] >= WINDOW)
            row[column] += each["waited"]
            row[column + 1] += each["unwaited"]
    print(f"{programs} programs\n| Within | Conflict | Under {WINDOW} apart: waited | not | Further: waited | not |")
    for (actor, hazard), counts in sorted(rows.items()):
        print(f"| {actor} | {hazard} |", " | ".join(f"{count:,}" for count in counts), "|")


if __name__ == "__main__":
    main()
