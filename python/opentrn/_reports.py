"""Where the reports of JAX's and PyTorch's executions go."""

import contextlib
import json
import sys
from collections.abc import Iterator
from typing import Any

from . import _native

_open_lists: dict[int, list[dict[str, Any]]] = {}


@contextlib.contextmanager
def reports() -> Iterator[list[dict[str, Any]]]:
    """Gives a list that gets the report of each execution that JAX or PyTorch makes meanwhile."""
    collected: list[dict[str, Any]] = []
    _run_what_waits()
    _open_lists[id(collected)] = collected
    _native.want_reports(True)
    try:
        yield collected
        _run_what_waits()
    finally:
        del _open_lists[id(collected)]
        _native.want_reports(bool(_open_lists))


def _run_what_waits() -> None:
    """PyTorch's device gathers operations, which belong to the list that was open when they were called."""
    if pending := sys.modules.get("opentrn._torch.device.pending"):
        pending.flush()


def are_wanted() -> bool:
    return bool(_open_lists or _native.settings().report)


def collect(report: dict[str, Any]) -> None:
    for collected in list(_open_lists.values()):
        collected.append(report)


def record(report: dict[str, Any]) -> None:
    collect(report)
    if path := _native.settings().report:
        _native.append_line("OPENTRN_REPORT", path, json.dumps(report))
