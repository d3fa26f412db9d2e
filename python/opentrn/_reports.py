"""Where the reports of JAX's, PyTorch's and kernels' executions go."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

from . import _native
from ._times import finish_pending

_open_lists: dict[int, list[dict[str, Any]]] = {}


@contextlib.contextmanager
def reports() -> Iterator[list[dict[str, Any]]]:
    """Gives a list that gets the report of each execution that JAX, PyTorch or a kernel's call makes meanwhile."""
    collected: list[dict[str, Any]] = []
    finish_pending()
    _open_lists[id(collected)] = collected
    _native.want_reports(True)
    try:
        yield collected
        finish_pending()
    finally:
        del _open_lists[id(collected)]
        _native.want_reports(bool(_open_lists))


def are_wanted() -> bool:
    return bool(_open_lists or _native.settings().report)


def collect(report: dict[str, Any]) -> None:
    for collected in list(_open_lists.values()):
        collected.append(report)


def record(report: dict[str, Any]) -> None:
    collect(report)
    if path := _native.settings().report:
        _native.append_line("OPENTRN_REPORT", path, json.dumps(report))
