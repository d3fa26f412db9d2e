"""Errors that point at the kernel's source."""

import linecache
import os
import sys
from types import FrameType
from typing import NoReturn

from .._errors import InputError

_PACKAGE = os.path.dirname(__file__) + os.sep
_OPERATORS = {
    "__getitem__": "indexing",
    "__setitem__": "assignment",
    "__eq__": "comparison",
    "__ne__": "comparison",
    "__array__": "conversion",
}


class NkiValidationError(InputError, AssertionError):
    """A kernel breaks a rule of the language or of the chip. `file` and `line` say where."""

    __module__ = "nki.isa"
    file = ""
    line = 0


class SpillWarning(UserWarning):
    """A kernel's live tiles do not fit in SBUF or PSUM, so some of them wait in the next larger memory."""

    __module__ = "nki"


class ConstraintWarning(UserWarning):
    """A kernel breaks a documented rule, in a way that public kernels do too or that only a real fabric minds."""

    __module__ = "nki"


def caller() -> tuple[FrameType, str]:
    """The innermost frame outside this package, and the name of the function that it called."""
    frame = called = sys._getframe(1)
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        called = frame
        frame = frame.f_back
    return frame, called.f_code.co_name


def error_at(file: str, line: int, message: str) -> NkiValidationError:
    summary, _, details = message.partition("\n")
    source = linecache.getline(file, line).strip()
    error = NkiValidationError(
        "\n".join(filter(None, [f"{file}:{line}: {summary}", source and f"    {source}", details]))
    )
    error.file = file
    error.line = line
    return error


def fail(message: str) -> NoReturn:
    frame, function = caller()
    function = _OPERATORS.get(function, function.strip("_"))
    raise error_at(frame.f_code.co_filename, frame.f_lineno, f"{function}: {message}")
