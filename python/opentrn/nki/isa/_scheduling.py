"""Naming instructions and moving them. The tracer keeps neither their names nor a way to reorder them."""

from typing import Any, NoReturn

from .._core import NkiInstruction
from .._errors import fail
from .._status import unsupported

_NO_MOVES = "moving an instruction is not supported; write the instructions in the order that you want"


@unsupported("use what the instruction's call returns")
def instruction(
    name: str | None = None, *, input_name: str | None = None, output_name: str | None = None, iterations: Any = None
) -> NoReturn:
    """Finds an instruction by its name, or by that of an operand."""
    fail("finding an instruction by name is not supported; use what its call returns")


@unsupported("write the instructions in that order")
def schedule_after(
    self: NkiInstruction, target: NkiInstruction, *, add_dependency: Any = None, carry_cone: bool = False
) -> NoReturn:
    """Moves this instruction to just after another."""
    fail(_NO_MOVES)


@unsupported("write the instructions in that order")
def schedule_before(
    self: NkiInstruction, target: NkiInstruction, *, add_dependency: Any = None, carry_cone: bool = False
) -> NoReturn:
    """Moves this instruction to just before another."""
    fail(_NO_MOVES)


for _method in (schedule_after, schedule_before):
    setattr(NkiInstruction, _method.__name__, _method)
