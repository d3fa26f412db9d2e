"""The compiler's estimate of each graph against `opentrn profile` of what it compiled.

python benchmarks/estimate.py [--target CHIP] [--every N] [GRAPH...]    (default: the corpus's graphs)
"""

import argparse
import json
import os
import statistics
import subprocess
import tempfile
from pathlib import Path

from emulator import OPENTRN

CORPUS = Path(os.environ.get("OPENTRN_CORPUS", Path.home() / ".cache/opentrn/corpus"))
AIM = 0.1


def times(graph: Path, target: str, folder: str) -> tuple[float, float]:
    neff, report = Path(folder, "graph.neff"), Path(folder, "report.json")
    flags = ["--target", target, "--auto-cast", "matmult", "--output", str(neff), "--report", str(report)]
    subprocess.run([OPENTRN, "compile", graph, *flags], check=True, capture_output=True)
    profile = subprocess.run([OPENTRN, "profile", neff, "--json"], check=True, capture_output=True).stdout
    return json.loads(report.read_text())["estimated_ns"], json.loads(profile)["total_ns"]


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--target", default="trn1")
    parser.add_argument("--every", type=int, default=1)
    parser.add_argument("graphs", nargs="*", type=Path)
    options = parser.parse_args()
    graphs = options.graphs or sorted(CORPUS.glob("*.hlo")) or parser.error(f"there is no graph in {CORPUS}")
    errors = []
    with tempfile.TemporaryDirectory() as folder:
        for graph in graphs[:: options.every]:
            estimated, modelled = times(graph, options.target, folder)
            errors.append(abs(estimated / modelled - 1))
            print(f"{graph.stem}: {estimated:.0f} ns against {modelled:.0f}, {estimated / modelled - 1:+.1%}")
    within = sum(error <= AIM for error in errors)
    print(f"{within} of {len(errors)} within {AIM:.0%}; mean {statistics.mean(errors):.1%}, worst {max(errors):.1%}")


if __name__ == "__main__":
    main()
