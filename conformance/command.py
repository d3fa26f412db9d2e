"""Finding and running the `opentrn` command. The tests and the benchmarks share this, so it imports no package."""

import json
import os
import shlex
import subprocess
import sys
from collections.abc import Container, Sequence
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
EXAMPLES = ROOT / "examples"
COMMAND = shlex.split(os.environ.get("OPENTRN", "")) or [str(ROOT / "target/release/opentrn")]
TIME_LIMIT_S = 600
# The exit statuses of a command that has judged a program, whichever way.
JUDGED = (0, 1)
PRINT_PEAK = """
import os, sys
_, status, usage = os.wait4(os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ), 0)
print(usage.ru_maxrss * 1024)
sys.exit(os.waitstatus_to_exitcode(status))
"""


class Failure(Exception):
    """The product refused, crashed, or wrote something unusable."""


def call(*arguments: object, statuses: Container[int] = (0,), command: Sequence[str] = COMMAND) -> str:
    """Returns what the command printed."""
    try:
        done = subprocess.run([*command, *map(str, arguments)], capture_output=True, text=True, timeout=TIME_LIMIT_S)
    except FileNotFoundError:
        raise Failure(f"there is no {command[0]}: run `cargo build --release`, or set OPENTRN") from None
    except subprocess.TimeoutExpired:
        raise Failure(f"{arguments[0]}: no answer in {TIME_LIMIT_S} s") from None
    if done.returncode not in statuses:
        raise Failure(f"{arguments[0]}: exit {done.returncode}: {' '.join((done.stderr or done.stdout).split())[:200]}")
    return done.stdout


def peak_bytes(*arguments: object, statuses: Container[int] = (0,)) -> int:
    """The command's greatest resident size.

    Linux counts that of the process which started it too. So a bare Python starts it, and no answer is under 8 MB.
    """
    launcher = [sys.executable, "-I", "-S", "-c", PRINT_PEAK, *COMMAND]
    return int(call(*arguments, statuses=statuses, command=launcher).split()[-1])


def tensor_bytes(neff: Path) -> int:
    """Of the program's inputs and outputs."""
    memory = json.loads(call("inspect", neff, "--json"))["memory"]
    return int(memory["inputs"] + memory["outputs"])


def profile(neff: Path, ranks: int = 1) -> dict[str, Any]:
    return json.loads(call("profile", neff, "--json", *(["--ranks", ranks] if ranks > 1 else [])))


def compile_hlo(hlo: bytes, folder: Path, target: str = "trn2", auto_cast: str = "none", cores: int = 1) -> Path:
    """The graph and the NEFF replace any earlier ones in the folder."""
    graph = folder / "graph.pb"
    graph.write_bytes(hlo)
    neff = folder / "graph.neff"
    neff.unlink(missing_ok=True)
    call("compile", graph, "--target", target, "--auto-cast", auto_cast, "--lnc", cores, "--output", neff)
    return neff
