"""Tells the author of a script that keeps its tensors on the CPU that its pass says nothing of the chip."""

import atexit
import os
import sys
from pathlib import Path

_NOTHING_RAN = (
    "ran nothing on the chip, because its tensors stayed on the CPU. Move the model and its inputs with "
    ".to('neuron'), or if you mean to use the CPU, set TORCH_DEVICE_BACKEND_AUTOLOAD=0"
)


def watch() -> None:
    """Only in a user's own script. Launchers such as `torchrun`, workers and `python -c` import PyTorch too."""
    main = sys.modules.get("__main__")
    script = Path(getattr(main, "__file__", None) or "")
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(script.parts)
    if getattr(main, "__name__", "") == "__main__" and script.suffix == ".py" and not is_installed:
        atexit.register(_at_exit, script.name, os.getpid())


def _at_exit(script: str, process: int) -> None:
    # The device, the back ends, kernels and JAX all load opentrn. The ranks of `mp.spawn` do so in other processes.
    may_have_run = "opentrn" in sys.modules or "multiprocessing.popen_spawn_posix" in sys.modules
    # An uncaught exception speaks for itself, and a forked child's parent for the child.
    if not (may_have_run or hasattr(sys, "last_value") or os.getpid() != process):
        print(f"opentrn: warning: PyTorch in {script} {_NOTHING_RAN}", file=sys.stderr)
