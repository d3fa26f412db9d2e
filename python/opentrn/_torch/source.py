"""Which line to blame: the user's, and not that of a library which the user called."""

import functools
import os
import re
import sys
import sysconfig
from collections.abc import Iterable

import torch

Line = tuple[str, int]
UNKNOWN: Line = ("", 0)

_FRAMEWORK = (torch.__path__[0] + os.sep, os.path.dirname(os.path.dirname(__file__)) + os.sep, "<frozen", "<eval_with")
_STANDARD = sysconfig.get_path("stdlib")


@functools.cache
def is_framework(file: str) -> bool:
    """Whether it is PyTorch's, ours or a plain module of Python's, none of which a model is written in."""
    return file.startswith(_FRAMEWORK) or "torch_neuronx" in file.split(os.sep) or os.path.dirname(file) == _STANDARD


@functools.cache
def is_users(file: str) -> bool:
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(file.split(os.sep))
    return not (is_installed or is_framework(file) or file.startswith(_STANDARD + os.sep))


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
    return max(reversed([*lines]), key=lambda line: (is_users(line[0]), not is_framework(line[0])), default=UNKNOWN)


def frames_of(node: torch.fx.Node) -> list[Line]:
    """The stack at which it was traced, from the outermost frame."""
    frames = re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or "")
    return [(file, int(line)) for file, line in frames]


def described(what: str, traced: Line = UNKNOWN) -> str:
    """Where a graph was traced wholly inside a library, the user's line is the one that is calling it now."""
    lines = [traced] if traced[0] and is_users(traced[0]) else [calling_line(), traced]
    places = [f"{file}:{line}" for file, line in lines if file]
    return f"{what}, from {', by way of '.join(places)}" if places else what
