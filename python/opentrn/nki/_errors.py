"""Errors that point at the kernel's source."""

import linecache
import os
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, NoReturn, TypeVar

from .._errors import InputError

Function = TypeVar("Function", bound=Callable[..., Any])

# Errors and origins name the innermost frame whose file is elsewhere.
PACKAGE = os.path.dirname(__file__) + os.sep
_OPERATORS = {
    "__setitem__": "assignment",
    "__eq__": "comparison",
    "__ne__": "comparison",
    "__array__": "conversion",
    # Native methods call these themselves.
    "as_dtype": "dtype",
    "as_region": "buffer",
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
    while frame.f_back is not None and frame.f_code.co_filename.startswith(PACKAGE):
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


def refusal(message: str, method: str) -> NkiValidationError:
    """The error for a call of the kernel's. `method` is what it called, if that was native code, which has no frame."""
    frame, function = caller()
    function = method if function == "refusal" else _OPERATORS.get(function, function.strip("_"))
    return error_at(frame.f_code.co_filename, frame.f_lineno, f"{function}: {message}")


def described(value: object) -> str:
    """`repr` for a native message. From a frame of this package, a tensor leaves its values out."""
    return repr(value)


def fail(message: str) -> NoReturn:
    raise refusal(message, "kernel")


def renamed(function: Function, name: str) -> Function:
    """For a function that another makes. Errors and origins name it by its code."""
    function.__name__ = function.__qualname__ = name
    function.__code__ = function.__code__.replace(co_name=name)
    return function
