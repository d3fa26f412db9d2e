"""How each function of the API is carried out. `docs/nki-api.md` is generated from these marks."""

from collections.abc import Callable
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


def _mark(status: str) -> Callable[[str], Callable[[Function], Function]]:
    def with_note(note: str) -> Callable[[Function], Function]:
        def mark(function: Function) -> Function:
            vars(function)["_status"] = (status, note)
            return function

        return mark

    return with_note


# The note of `native` is the instruction's name in `docs/instructions.md`.
native = _mark("native")
composed = _mark("composed")
partial = _mark("partial")
no_effect = _mark("no effect")
unsupported = _mark("not supported")
