"""A loop on the chip is traced once, so a tile or register that its body gives a new value never reaches round two."""

import dis
from types import FrameType
from typing import Any

from .._core import NkiTensor
from .._errors import error_at
from .._trace import current
from ..isa._registers import VirtualRegister
from ..isa._scalars import NkiScalar


def _tensor(value: Any) -> NkiTensor | None:
    if isinstance(value, VirtualRegister):
        return value._cell
    if isinstance(value, NkiScalar):
        return value._value
    return value if isinstance(value, NkiTensor) else None


class Variables:
    """The tiles and registers that a function's variables hold as one of its loops opens."""

    def __init__(self, frame: FrameType) -> None:
        self._frame = frame
        self._offset = frame.f_lasti
        self._first_statement = current().position
        tensors = {name: _tensor(value) for name, value in frame.f_locals.items()}
        self._before = {name: tensor for name, tensor in tensors.items() if tensor is not None}

    def _is_read_first(self, name: str) -> bool:
        """Whether the body takes the variable's value before it assigns to it."""
        for instruction in dis.get_instructions(self._frame.f_code):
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
        variables = self._frame.f_locals
        for name, old in self._before.items():
            new = _tensor(variables.get(name))
            if new is None:
                continue
            born, _ = trace.history(new) or (0, None)
            _, mention = trace.history(old) or (0, None)
            is_old_used = mention is not None and mention >= self._first_statement
            if born > self._first_statement and is_old_used and self._is_read_first(name):
                raise error_at(
                    self._frame.f_code.co_filename,
                    self._frame.f_lineno,
                    f"this loop runs on the chip, so every round would see the `{name}` from before it, not the one "
                    f"that its body assigns; update `{name}` in place, with `+=`, `{name}[...] =` or an instruction",
                )
