"""What the instructions share: their result, and the names of operators and engines."""

from enum import Enum
from typing import Any, TypeVar

from .._core import NkiInstruction, NkiTensor, advise, column, copied, depend, scalar
from .._dtypes import float32
from .._errors import fail
from .._status import composed
from .._trace import needs_generation
from .constants import dependency, engine, reduce_cmd

Choice = TypeVar("Choice", bound=Enum)


@composed("a wait for each producer, where no data makes one already, whatever `kind` is")
def depends_on(self: NkiInstruction, *producers: NkiInstruction, kind: Any = None) -> NkiInstruction:
    """Asks that this instruction runs after others."""
    if kind is not None:
        choice(dependency, "kind", kind)
    if not all(isinstance(producer, NkiInstruction) for producer in producers):
        fail("it takes the results of nki.isa instructions")
    for producer in producers:
        depend(self, producer)
    return self


setattr(NkiInstruction, "depends_on", depends_on)  # noqa: B010  To a type checker it is declared already.


def check_priority(priority: Any) -> None:
    if priority is not None:
        needs_generation(4, "`priority`")
        if priority not in range(4):
            fail(f"`priority` is {priority!r}, but must be from 0 to 3")


def widened_scalar(name: str, value: Any, like: NkiTensor) -> Any:
    """A number, or a column of any type as fp32."""
    if not isinstance(value, NkiTensor):
        scalar(name, value, like)
        return value
    column(name, value, like)
    return value if value.dtype is float32 else copied(value, float32)


def choice(kind: type[Choice], name: str, value: Any, allowed: str = "") -> Choice:
    """A member of an enumeration, given as itself, by name or by number. `allowed` lists names."""
    member = value
    if type(value) is int:
        advise(f"`{name}` is the number {value}, but must be a member of nisa.{kind.__name__}")
    if type(value) is not kind:
        member = next((each for each in kind if value in (each._name_, each._value_)), None)
    if member is None or (allowed and f" {member._name_} " not in f" {allowed} "):
        names = ", ".join(allowed.split() or kind.__members__)
        fail(f"`{name}` is {value}, but must be one of nisa.{kind.__name__}: {names}")
    return member


def engine_name(value: Any, allowed: str) -> str:
    return "unknown" if value is None else choice(engine, "engine", value, allowed)._name_


def command_name(value: Any, allowed: str) -> str:
    return choice(reduce_cmd, "reduce_cmd", value, allowed)._name_


BITWISE = {
    "invert": "not",
    "bitwise_and": "and",
    "bitwise_or": "or",
    "bitwise_xor": "xor",
    "left_shift": "shift_left",
    "right_shift": "shift_right",
}
COMPARISONS = {
    "equal": "eq",
    "not_equal": "ne",
    "greater": "gt",
    "greater_equal": "ge",
    "less": "lt",
    "less_equal": "le",
}
FOLDS = {"add": "add", "subtract": "subtract", "multiply": "multiply", "maximum": "max", "minimum": "min"}
LOGICAL = {name: name for name in ("logical_and", "logical_or", "logical_xor")}
ARITHMETIC = {**FOLDS, **COMPARISONS, **LOGICAL, "abs_max": "abs_max", "abs_min": "abs_min"}
_SYNONYMS = {"max": "maximum", "min": "minimum", "absolute": "abs", "sum": "add", "prod": "multiply"}


def operator_name(op: Any) -> str:
    """Operators are told apart by name, so NumPy's functions serve as well as `nl`'s."""
    name = getattr(op, "__name__", "")
    return _SYNONYMS.get(name, name)


def operator(name: str, op: Any, table: dict[str, str]) -> str:
    known = table.get(operator_name(op))
    if known is None:
        given = f"nl.{operator_name(op)}" if operator_name(op) else repr(op)
        fail(f"`{name}` is {given}, but must be one of nl.{', nl.'.join(table)}")
    if known in ("abs_max", "abs_min"):
        needs_generation(4, f"nl.{known}")
    return known
