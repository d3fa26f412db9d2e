"""A loop on the chip is traced once, so a tile or register that its body gives a new value never reaches round two."""

import dis
from collections.abc import Callable, Mapping
from contextlib import suppress
from types import FrameType, FunctionType
from typing import Any

from .._core import NkiTensor
from .._errors import caller, error_at
from .._trace import current
from ..isa._registers import VirtualRegister
from ..isa._scalars import NkiScalar


def _tensor(value: Any) -> NkiTensor | None:
    if isinstance(value, VirtualRegister):
        return value._cell
    if isinstance(value, NkiScalar):
        return value._value
    return value if isinstance(value, NkiTensor) else None


def _tensors_of(variables: Mapping[str, Any]) -> dict[str, NkiTensor]:
    """By how the kernel spells each: a variable, or an item of a list or a dict."""
    values = dict(variables)
    for name, value in variables.items():
        if isinstance(value, list | dict):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            values.update({f"{name}[{key!r}]": item for key, item in items if isinstance(key, int | str)})
    return {name: tensor for name, value in values.items() if (tensor := _tensor(value)) is not None}


def _enclosed(body: Any) -> dict[str, Any]:
    """The variables that a function shares with those around it."""
    variables = {}
    for name, cell in zip(body.__code__.co_freevars, body.__closure__ or (), strict=True):
        # A variable that has no value yet.
        with suppress(ValueError):
            variables[name] = cell.cell_contents
    return variables


def call_body(body: Callable[..., Any], *arguments: Any) -> Any:
    """Traces the function that is the body of a loop or of a branch."""
    if not isinstance(body, FunctionType):
        return body(*arguments)
    variables = Variables(caller()[0], body)
    result = body(*arguments)
    variables.refuse_carried()
    return result


class Variables:
    """The tiles and registers that variables hold as a frame's loop opens. Its body follows there, or is a function."""

    def __init__(self, frame: FrameType, body: FunctionType | None = None) -> None:
        self._frame = frame
        self._body = body
        self._code = frame.f_code if body is None else body.__code__
        self._offset = frame.f_lasti if body is None else -1
        # What is made after this statement belongs to the body. A function's scope is open already.
        self._first_statement = current().position - (body is not None)
        self._before = self._now()

    def _now(self) -> dict[str, NkiTensor]:
        return _tensors_of(self._frame.f_locals if self._body is None else _enclosed(self._body))

    def _is_read_first(self, name: str) -> bool:
        """Whether the body takes the variable's value before it assigns to it."""
        for instruction in dis.get_instructions(self._code):
            if instruction.offset > self._offset and instruction.opcode in (*dis.haslocal, *dis.hasfree):
                # From Python 3.13, one instruction may do two things: STORE_FAST_LOAD_FAST.
                actions = [word for word in instruction.opname.split("_") if word in ("LOAD", "STORE")]
                names = instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)
                for action, each in zip(actions, names, strict=False):
                    if each == name:
                        return action == "LOAD"
        return False

    def refuse_carried(self) -> None:
        """Call it as the body ends."""
        trace = current()
        now = self._now()
        for name, old in self._before.items():
            new = now.get(name)
            if new is None or new is old:
                continue
            born, _ = trace.history(new) or (0, None)
            _, mention = trace.history(old) or (0, None)
            is_old_used = mention is not None and mention >= self._first_statement
            if born > self._first_statement and is_old_used and self._is_read_first(name.partition("[")[0]):
                raise error_at(
                    self._frame.f_code.co_filename,
                    self._frame.f_lineno,
                    f"this runs on the chip and is traced once, so every iteration would see the `{name}` from before "
                    f"it, and what follows only the one that its body assigns; update `{name}` in place, with `+=`, "
                    f"`{name}[...] =` or an instruction, and keep a scalar in a tile with nisa.scalar_store",
                )
