"""The modelled time of whatever runs in a block of code."""

import atexit
import contextlib
import functools
import json
import os
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from . import _native

_VARIABLE = "OPENTRN_TIMES"


class Times(list[dict[str, Any]]):
    """The lines of `OPENTRN_TIMES`, one for each execution."""

    __module__ = "opentrn"

    @property
    def total_ns(self) -> float:
        """Their sum. Ranks run side by side, so of several it is the busiest one's."""
        by_rank: dict[int, float] = defaultdict(float)
        for execution in self:
            by_rank[execution["rank"] or 0] += execution["total_ns"]
        return max(by_rank.values(), default=0.0)


@contextlib.contextmanager
def modelled_time() -> Iterator[Times]:
    """Gives a list that, once the block ends, has each execution of this process and of those that it started."""
    times = Times()
    finish_pending()
    with _log() as path, path.open("a+b") as file:
        start = file.tell()
        yield times
        finish_pending()
        file.seek(start)
        times.extend(map(json.loads, file))


@contextlib.contextmanager
def _log() -> Iterator[Path]:
    """The file that is in use already, or else our own. Its name holds in any folder that the block moves to."""
    before = os.environ.get(_VARIABLE)
    path = (_native.settings().times or _own_file(os.getpid())).absolute()
    os.environ[_VARIABLE] = str(path)
    try:
        yield path
    finally:
        os.environ.pop(_VARIABLE, None)
        if before is not None:
            os.environ[_VARIABLE] = before


@functools.cache
def _own_file(_pid: int) -> Path:
    """It lasts as long as the process, since a child that one block starts may go on working in the next."""
    folder = tempfile.TemporaryDirectory()
    atexit.register(folder.cleanup)
    return Path(folder.name, "times.jsonl")


def finish_pending() -> None:
    """PyTorch's device runs operations some time after they are asked for. They belong to the block that asked."""
    if pending := sys.modules.get(f"{__package__}._torch.device.pending"):
        pending.flush()
