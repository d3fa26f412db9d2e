"""usage: python -m benchmarks NAME [ARGUMENT...]

Runs one benchmark under `opentrn exec`, from a checkout. $OPENTRN is the command (default target/release/opentrn).
Measure on a quiet machine. Each file opens with its arguments, its method and what it needs, and docs/figures.md has
the results. What is measured on the vendor's programs is in `python -m conformance`.
"""

import ast
import os
import sys
from pathlib import Path

from conformance.command import COMMAND, EXAMPLES, ROOT

FILES = {file.stem.replace("_", "-"): file for file in sorted(Path(__file__).parent.glob("[a-z]*.py"))}
# The benchmarks import the examples' models and kernels, and the tests' helpers and plugins.
SOURCES = [ROOT, EXAMPLES, EXAMPLES / "nki", ROOT / "tests/helpers", ROOT / "tests/clients"]


def usage() -> str:
    summaries = {name: ast.get_docstring(ast.parse(file.read_text())) or "" for name, file in FILES.items()}
    return "\n".join([__doc__, *(f"{name:16} {summary.splitlines()[0]}" for name, summary in summaries.items())])


def main(name: str = "", *arguments: str) -> None:
    if name not in FILES:
        sys.exit(usage())
    paths = [*map(str, SOURCES), *filter(None, [os.environ.get("PYTHONPATH")])]
    os.environ["PYTHONPATH"] = os.pathsep.join(paths)
    command = [*COMMAND, "exec", "--", sys.executable, "-m", f"benchmarks.{FILES[name].stem}", *arguments]
    try:
        os.execvp(command[0], command)
    except FileNotFoundError:
        sys.exit(f"there is no {command[0]}: run `cargo build --release`, or set OPENTRN")


if __name__ == "__main__":
    main(*sys.argv[1:])
