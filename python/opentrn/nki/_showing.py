"""Tensors and registers as text. Under `nki.simulate` that has their values, unless it is for one of our messages."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import numpy as np

from ._core import NkiTensor
from ._errors import PACKAGE
from ._looking import NoValues, can_look, look

Seen = tuple[np.ndarray, list[str]]
_CONVERSIONS = ("__repr__", "__str__", "__format__")
# These wrap the `__repr__` of a data class.
_WRAPPERS = ("dataclasses", "reprlib")


def _is_for_a_message() -> bool:
    """Whether this package wants the text, of the value itself or of something that holds it."""
    frame: FrameType = sys._getframe(2)
    while frame.f_back and (frame.f_code.co_name in _CONVERSIONS or frame.f_globals.get("__name__") in _WRAPPERS):
        frame = frame.f_back
    return frame.f_code.co_filename.startswith(PACKAGE)


def _seen(values_of: Callable[[Any], Seen], value: Any) -> Seen | str | None:
    """The values, or why they cannot be had, or `None` if nobody is looking."""
    if not can_look() or _is_for_a_message():
        return None
    try:
        return values_of(value)
    except NoValues as why:
        return str(why)
    # A debugger that lists its variables must get text. The kernel's own run raises what is wrong with it.
    except Exception as error:
        summary = str(error).partition("\n")[0]
        return f"not known, since the kernel cannot run up to here: {summary}"


def _elements(values: np.ndarray, spec: str) -> str:
    if values.dtype.type.__module__ == "ml_dtypes":
        values = values.astype(np.float32)
    formatter: Any = {"all": lambda each: format(each.item(), spec)}
    return np.array2string(values, formatter=formatter) if spec else str(values)


def show_as_array(kind: type, values_of: Callable[[Any], Seen]) -> None:
    """Adds NumPy's text of the values to a class's own `repr`. A format applies to each element."""
    describe: Callable[[Any], str] = vars(kind)["__repr__"]

    def __format__(self: Any, spec: str = "") -> str:
        seen = _seen(values_of, self)
        if not isinstance(seen, tuple):
            return describe(self) + (f": {seen}" if seen else "")
        values, remarks = seen
        return ", ".join([describe(self), *remarks]) + "\n" + _elements(values, spec)

    for name in _CONVERSIONS:
        setattr(kind, name, __format__)


def show_as_number(kind: type, tile_of: Callable[[Any], NkiTensor]) -> None:
    """For a class whose value is the one element of a tile. `str` and f-strings give the bare number."""
    describe: Callable[[Any], str] = vars(kind)["__repr__"]

    def values_of(value: Any) -> Seen:
        return of_tensor(tile_of(value))

    def text(self: Any, seen: Seen | str | None, spec: str, form: str) -> str:
        if not isinstance(seen, tuple):
            return describe(self) + (f": {seen}" if seen else "")
        values, remarks = seen
        return form.format(format(values.item(), spec)) + "".join(f" ({remark})" for remark in remarks)

    def __repr__(self: Any) -> str:
        return text(self, _seen(values_of, self), "", kind.__name__ + "({})")

    def __format__(self: Any, spec: str = "") -> str:
        return text(self, _seen(values_of, self), spec, "{}")

    for name, method in zip(_CONVERSIONS, (__repr__, __format__, __format__), strict=True):
        setattr(kind, name, method)


def of_tensor(tensor: NkiTensor) -> Seen:
    (values,), remarks = look([tensor])
    return values, remarks


show_as_array(NkiTensor, of_tensor)
