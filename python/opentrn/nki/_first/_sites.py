"""What the kernel's code does with the tile that a call returns.

Python evaluates `op(...)` before it looks at the left side of `x[...] = op(...)`, but the chip's instruction writes
straight to `x`. So an instruction waits for its destination wherever the caller's bytecode shows that an assignment is
the only use of its result. A wrong "yes" from here costs nothing, since the next instruction issues a waiting one.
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
            name = each.argval if action == "STORE_DEREF" else ""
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

    def is_assigned(self, position: int) -> bool:
        """Whether the value on top of the stack before this step is only the right side of `x[...] =` or `+=`."""
        first = self.steps[position]
        if first.action == "store":
            return first.name not in self.kept and position in self.loads and self.is_assigned(self.loads[position] + 1)
        above = 0
        for step in self.steps[position:]:
            if _STORES.get(step.action) == above or (step.action, above) == ("+=", 0):
                return True
            above += step.effect
            if above <= 0 or step.action == "jump":
                break
        return False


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
        self.is_assigned = code.is_assigned(position)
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

    def here(self) -> tuple[Site, bool]:
        """The call that is being served, and whether an assignment is all that becomes of its result."""
        frame, operation = user_frame(sys._getframe(1))
        site = last = self._at(frame, operation)
        while last.is_returned and frame.f_back is not None:
            frame, _ = user_frame(frame.f_back)
            last = self._at(frame, "")
        return site, last.is_assigned
