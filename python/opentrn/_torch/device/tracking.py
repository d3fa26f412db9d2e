"""Which operations the chip has run, and which the CPU has run in its place."""

import contextlib
from collections.abc import Iterator
from typing import Any

from ... import _native, _reports
from ..._errors import UnsupportedError
from .. import on_chip

# For `torch_neuronx.get_fallback_ops` and `get_executed_ops`.
on_the_cpu: dict[str, None] = {}
on_the_device: dict[str, None] = {}


@contextlib.contextmanager
def falling_back(op: Any, what: str) -> Iterator[None]:
    """Around all that the CPU computes for the device."""
    if _native.settings().strict:
        raise UnsupportedError(f"not supported on the chip:\n  {what}\nOPENTRN_STRICT forbids the CPU fallback.")
    yield
    on_the_cpu[op._schema.name] = None
    if _reports.are_wanted():
        on_chip.record("torch_eager", [], [what])
