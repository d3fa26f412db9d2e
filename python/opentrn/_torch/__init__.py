"""PyTorch on the chip: `device` has the eager device, and `compiling` the back ends of `torch.compile`.

Both write HLO by one table of rules, which `lowering` applies.
"""

from collections.abc import Callable
from typing import Any


def __getattr__(name: str) -> Callable[..., Any]:
    """`torch.compile` asks for its back end at once, but calls it only when a compiled function is called, if ever."""
    if name not in ("backend", "neuron_backend"):
        raise AttributeError(name)
    from . import compiling, on_chip

    on_chip.expect_runs()
    return getattr(compiling, name)
