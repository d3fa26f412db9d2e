"""What the kernel's code does with the tile that a call returns.

Python evaluates `op(...)` before it looks at the left side of `x[...] = op(...)`, but the chip's instruction writes
straight to `x`. So an instruction waits for its destination wherever the caller's bytecode shows that an assignment is
the only use of its result. Only that very assignment may take the instruction over: if its left side turns out to be a
list, the result lives on there, and the next instruction issues the waiting one.
"""

import dis
import os
import sys
from bisect import bisect_right
from collections.abc import Callable
from functools import cached_property, lru_cache
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple

_PACKAGE = os.path.dirname(__file__) + os.sep
_JUMPS = frozenset(dis.hasjrel + dis.hasjabs)
# With how many values above the assigned one on the stack.
_STORES = {"STORE_SUBSCR": 2, "STORE_SLICE": 3}


class _Step(NamedTuple):
    offset: int
    action: str
    """`load` or `store` of a local variable, `+=`, or the name of any other opcode."""
    name: str
    effect: int
    block: int
    """Steps of one block run one after another."""


def _steps_of(code: CodeType) -> list[_Step]:
    steps = []
    block = 0
    for each in dis.get_instructions(code):
        block += each.is_jump_target
        if "_FAST" in each.opname:
            # From Python 3.13, one opcode may do two of these.
            actions = [word.lower() for word in each.opname.split("_") if word in ("LOAD", "STORE", "DELETE")]
            names = each.argval if isinstance(each.argval, tuple) else (each.argval,)
            for action, name in zip(actions, names, strict=False):
                steps.append(_Step(each.offset, action, name, {"load": 1, "store": -1}.get(action, 0), block))
        elif each.opcode in _JUMPS:
            steps.append(_Step(each.offset, "jump", "", 0, block))
            block += 1
        elif each.opname not in ("EXTENDED_ARG", "NOP"):
            action = "+=" if (each.opname, each.argrepr) == ("BINARY_OP", "+=") else each.opname
            name = each.argval if action in ("LOAD_DEREF", "STORE_DEREF") else ""
            action = "BINARY_SUBSCR" if (action, each.argrepr) == ("BINARY_OP", "[]") else action
            steps.append(_Step(each.offset, action, name, dis.stack_effect(each.opcode, each.arg), block))
    return steps


class _Code:
    def __init__(self, code: CodeType) -> None:
        self.steps = _steps_of(code)
        self.offsets = [step.offset for step in self.steps]
        # For each store to a variable, the load that follows it in its block.
        self.loads: dict[int, int] = {}
        # The variables of which some value may be loaded twice, or in another block than it was stored in.
        self.kept: set[str] = set()
        stores: dict[tuple[str, int], int] = {}
        for position, step in enumerate(self.steps):
            if step.action == "store":
                stores[step.name, step.block] = position
            elif step.action == "load" and (step.name, step.block) in stores:
                self.loads[stores.pop((step.name, step.block))] = position
            elif step.action == "load":
                self.kept.add(step.name)

    def assignment(self, position: int) -> int | None:
        """The offset of the `x[...] =` or `+=` that alone takes the value on top of the stack before this step."""
        first = self.steps[position]
        if first.action == "store":
            is_loaded_once = first.name not in self.kept and position in self.loads
            return self.assignment(self.loads[position] + 1) if is_loaded_once else None
        above = 0
        for step in self.steps[position:]:
            if _STORES.get(step.action) == above or (step.action, above) == ("+=", 0):
                return step.offset
            above += step.effect
            if above <= 0 or step.action == "jump":
                break
        return None

    def _operand(self, end: int) -> list[_Step]:
        """The steps that push the value on top of the stack before this step, or none if that cannot be told."""
        pushed = 0
        for start in reversed(range(end)):
            step = self.steps[start]
            if step.block != self.steps[end].block or step.action in ("COPY", "SWAP"):
                break
            pushed += step.effect
            if pushed >= 1:
                return self.steps[start:end]
        return []

    def variables_of_indices(self, position: int) -> list[set[str]]:
        """If this step is `x[a, b]`: the variables that `a` is computed from, and those of `b`."""
        if self.steps[position].action not in ("BINARY_SUBSCR", "STORE_SUBSCR"):
            return []
        last = self.steps[position - 1]
        is_tuple = last.action == "BUILD_TUPLE"
        end = position - is_tuple
        indices: list[set[str]] = []
        for _ in range(1 - last.effect if is_tuple else 1):
            steps = self._operand(end)
            indices.insert(0, {step.name for step in steps if step.action in ("load", "LOAD_DEREF")})
            end -= len(steps)
        return indices


_code_of = lru_cache(maxsize=256)(_Code)
_CALL = (lambda function, *arguments: function(*arguments)).__code__


class Site:
    """A call in the kernel's code."""

    def __init__(self, frame: FrameType, operation: str) -> None:
        self.code = frame.f_code
        self.line = frame.f_lineno
        self.operation = operation
        code = _code_of(self.code)
        position = min(bisect_right(code.offsets, frame.f_lasti), len(code.steps) - 1)
        following = code.steps[position]
        self.assignment = code.assignment(position)
        self.is_returned = following.action == "RETURN_VALUE"
        self.variable = following.name if following.action in ("store", "STORE_DEREF") else ""

    @cached_property
    def _frames(self) -> tuple[FunctionType, FunctionType]:
        place = {"co_filename": self.code.co_filename, "co_firstlineno": self.line, "co_name": self.code.co_name}
        outer = _CALL.replace(**place)  # type: ignore[arg-type]
        return FunctionType(outer, {}), FunctionType(_CALL.replace(co_name=self.operation), {})

    def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Calls a function under frames like those of this call, from which errors and profiles take their line."""
        outer, inner = self._frames
        return outer(inner, function, *arguments)


def user_frame(frame: FrameType) -> tuple[FrameType, str]:
    """The nearest frame outside this package, and the name of the function that it called."""
    called = frame
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        called = frame
        frame = frame.f_back
    return frame, called.f_code.co_name


def variables_of_indices(frame: FrameType) -> list[set[str]]:
    """Of each index of the subscript that a frame is at."""
    code = _code_of(frame.f_code)
    return code.variables_of_indices(bisect_right(code.offsets, frame.f_lasti) - 1)


class Assignment(NamedTuple):
    """A frame's way from a call to the one assignment that takes its result, as offsets in its code."""

    frame: FrameType
    start: int
    end: int

    def is_running(self) -> bool:
        return self.frame.f_lasti == self.end and user_frame(sys._getframe(1))[0] is self.frame

    def is_past(self) -> bool:
        return not self.start <= self.frame.f_lasti <= self.end


class Sites:
    """Those of one trace. Each holds its code, so the code's id stays its own."""

    def __init__(self) -> None:
        self._known: dict[tuple[int, int], Site] = {}

    def _at(self, frame: FrameType, operation: str) -> Site:
        key = (id(frame.f_code), frame.f_lasti)
        site = self._known.get(key)
        if site is None or site.operation != operation:
            site = self._known[key] = Site(frame, operation)
        return site

    def here(self) -> tuple[Site, Assignment | None]:
        """The call that is being served, and the assignment that is all that becomes of its result, if one is."""
        frame, operation = user_frame(sys._getframe(1))
        site = last = self._at(frame, operation)
        while last.is_returned and frame.f_back is not None:
            frame, _ = user_frame(frame.f_back)
            last = self._at(frame, "")
        return site, None if last.assignment is None else Assignment(frame, frame.f_lasti, last.assignment)
