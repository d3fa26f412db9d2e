"""Loops: those that tracing unrolls, and those that run on the chip."""

import linecache
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from .._allocate import tile
from .._dtypes import int32
from .._errors import caller, fail
from .._layout import integer
from .._operands import is_number, spell
from .._status import native, no_effect
from .._trace import current
from ..isa._arithmetic import apply, apply_exactly, combine
from ..isa._registers import VirtualRegister, register_alloc, register_move
from ._carried import Variables

MAX_DEPTH = 64


def static_range(start: int, stop: int | None = None, step: int = 1) -> range:
    """Python's `range`: the loop is unrolled."""
    return range(0, start, step) if stop is None else range(start, stop, step)


def affine_range(start: int, stop: int | None = None, step: int = 1) -> range:
    """The same as `static_range`."""
    return static_range(start, stop, step)


def sequential_range(start: int, stop: int | None = None, step: int = 1) -> range:
    """The same as `static_range`."""
    return static_range(start, stop, step)


def _open(condition: VirtualRegister) -> None:
    trace = current()
    if trace.in_order:
        fail("a loop on the chip cannot be inside nl.no_reorder")
    if len(trace.open_loops) >= MAX_DEPTH:
        fail(f"loops on the chip nest at most {MAX_DEPTH} deep")
    trace.open_loops.append(len(trace.lines))
    trace.scopes.append({})
    trace.emit("loop")
    trace.emit(f"while condition={spell(condition._cell, [])}")


def _close() -> None:
    trace = current()
    trace.scopes.pop()
    trace.loops.append((trace.open_loops.pop(), len(trace.lines)))
    trace.emit("end")


def _below(result: VirtualRegister, left: VirtualRegister, right: VirtualRegister) -> None:
    # The difference is exact, and fp32 keeps its sign.
    gap = tile((1, 1), int32)
    combine(gap, right._cell, left._cell, "subtract")
    apply(result._cell, gap, ("gt", 0.0, False))


def _counted(start: Any, stop: Any, step: Any, frozen: bool) -> Iterator[VirtualRegister]:
    if isinstance(step, VirtualRegister) or not 0 < integer(step, "`step`") < 2**31:
        fail(f"`step` must be a positive integer that is known while the kernel is traced, not {step!r}")
    if not all(isinstance(bound, VirtualRegister) or is_number(bound) for bound in (start, stop)):
        fail(f"the bounds must be integers or registers, not {start!r} and {stop!r}")
    counter = register_alloc(start)
    limit = register_alloc(stop)
    more = register_alloc()
    _below(more, counter, limit)
    _open(more)
    variable = register_alloc(counter)
    variable._frozen = frozen
    yield variable
    apply_exactly(counter._cell, counter._cell, ("add", int(step), False))
    _below(more, counter, limit)
    _close()


@native("`branch`, `label`")
def dynamic_range(start: Any, stop: Any = None, step: int = 1) -> Iterator[VirtualRegister]:
    """A loop that runs on the chip. Its bounds may be registers, and its variable is one."""
    start, stop = (0, start) if stop is None else (start, stop)
    return _dynamic_range(_counted(start, stop, step, frozen=True))


def _dynamic_range(loop: Iterator[VirtualRegister]) -> Iterator[VirtualRegister]:
    variables = Variables(caller()[0])
    for index in loop:
        yield index
        variables.refuse_carried()


@native("`branch`, `label`")
def fori_loop(lower: Any, upper: Any, body_fun: Callable[[VirtualRegister], Any], step: int = 1) -> None:
    """Calls `body_fun(i)` in a loop that runs on the chip."""
    for index in _counted(lower, upper, step, frozen=False):
        body_fun(index)


@native("`branch`, `label`")
def while_loop(init: VirtualRegister, body_fun: Callable[[VirtualRegister], VirtualRegister]) -> None:
    """`r = init`, then on the chip `while r: r = body_fun(r)`."""
    if not isinstance(init, VirtualRegister):
        fail(f"`init` must be a register, not {init!r}")
    condition = register_alloc(init)
    _open(condition)
    following = body_fun(register_alloc(condition))
    if not isinstance(following, VirtualRegister):
        fail(f"`body_fun` must return the next condition as a register, not {following!r}")
    register_move(condition, following)
    _close()


def test_register(register: VirtualRegister) -> bool:
    """Traces `while register:`. The first test opens the loop and lets the body run once; the second closes it."""
    (frame, _) = caller()
    trace = current()
    site = (id(frame), frame.f_lineno)
    if trace.bare_loops and trace.bare_loops[-1][0] == site:
        _, condition, variables = trace.bare_loops.pop()
        variables.refuse_carried()
        register_move(condition, register)
        _close()
        return False
    if not re.match(r"\s*while[\s(]+(?!not\b)[^\s:]+[\s)]*:", linecache.getline(frame.f_code.co_filename, site[1])):
        raise TypeError("a register's value is not known while the kernel is traced; use nl.while_loop or nl.fori_loop")
    condition = register_alloc(register)
    trace.bare_loops.append((site, condition, Variables(frame)))
    _open(condition)
    return True


@no_effect("Results always follow program order; the scheduler is not steered.")
@contextmanager
def no_reorder() -> Iterator[None]:
    """Asks that the instructions of a block run in the order written."""
    trace = current()
    before = trace.in_order
    trace.in_order = True
    try:
        yield
    finally:
        trace.in_order = before
