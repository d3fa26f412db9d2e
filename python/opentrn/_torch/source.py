"""Which line to blame: the user's, and not that of a library which the user called."""

import functools
import os
import sys
import sysconfig
from collections.abc import Iterable

import torch

Line = tuple[str, int]
UNKNOWN: Line = ("", 0)

_FRAMEWORK = (torch.__path__[0] + os.sep, os.path.dirname(os.path.dirname(__file__)) + os.sep, "<frozen", "<eval_with")
_LIBRARIES = (sysconfig.get_path("stdlib") + os.sep, *_FRAMEWORK)


@functools.cache
def is_users(file: str) -> bool:
    installed = {"site-packages", "dist-packages", "torch_neuronx"}
    return not file.startswith(_LIBRARIES) and installed.isdisjoint(file.split(os.sep))


def calling_line() -> Line:
    """The innermost line of the user's on this thread's stack."""
    frame = sys._getframe(1)
    while not is_users(frame.f_code.co_filename):
        if frame.f_back is None:
            return UNKNOWN
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


def traced_line(lines: Iterable[Line]) -> Line:
    """Of a stack, the innermost that is the user's, or else a model library's, or else any."""
    return max(
        reversed([*lines]), key=lambda line: (is_users(line[0]), not line[0].startswith(_FRAMEWORK)), default=UNKNOWN
    )


def described(what: str, traced: Line = UNKNOWN) -> str:
    """Where a graph was traced wholly inside a library, the user's line is the one that is calling it now."""
    lines = [traced] if traced[0] and is_users(traced[0]) else [calling_line(), traced]
    places = [f"{file}:{line}" for file, line in lines if file]
    return f"{what}, from {', by way of '.join(places)}" if places else what
