"""`neuronx-cc` as a function."""

import subprocess
import sys


def main() -> int:
    """Runs `neuronx-cc` on `sys.argv[1:]`, and raises `SystemExit` with its status if it fails."""
    status = subprocess.run(["neuronx-cc", *sys.argv[1:]], check=False).returncode
    if status:
        raise SystemExit(status)
    return 0
