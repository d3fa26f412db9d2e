"""Loops: those that tracing unrolls, and those that run on the chip."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from .._core import apply, apply_exactly, close_loop, combine, open_loop, tile
from .._dtypes import int32
from .._errors import caller, fail
from .._numbers import integer, is_number
from .._status import composed, native
from .._trace import current
from ..isa._registers import VirtualRegister, register_alloc, register_move
from ._carried import Variables
from ._while import is_loop_test


def static_range(start: int, stop: int | None = None, step: int = 1) -> range:
    """Python's `range`: the loop is unrolled."""
    return range(0, start, step) if stop is None else range(start, stop, step)


def affine_range(start: int, stop: int | None = None, step: int = 1) -> range:
    """The same as `static_range`."""
    return range(0, start, step) if stop is None else range(start, stop, step)


def sequential_range(start: int, stop: int | None = None, step: int = 1) -> range:
    """The same as `static_range`."""
    return range(0, start, step) if stop is None else range(start, stop, step)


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
    open_loop(more._cell)
    variable = register_alloc(counter)
    variable._frozen = frozen
    yield variable
    apply_exactly(counter._cell, counter._cell, ("add", int(step), False))
    _below(more, counter, limit)
    close_loop()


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
    open_loop(condition._cell)
    following = body_fun(register_alloc(condition))
    if not isinstance(following, VirtualRegister):
        fail(f"`body_fun` must return the next condition as a register, not {following!r}")
    register_move(condition, following)
    close_loop()


def test_register(register: VirtualRegister) -> bool:
    """Traces `while register:`. The first test opens the loop and lets the body run once; the second closes it."""
    (frame, _) = caller()
    trace = current()
    site = (id(frame), frame.f_lineno)
    if trace.bare_loops and trace.bare_loops[-1][0] == site:
        _, condition, variables = trace.bare_loops.pop()
        variables.refuse_carried()
        register_move(condition, register)
        close_loop()
        return False
    if not is_loop_test(frame.f_code, frame.f_lasti):
        raise TypeError("a register's value is not known while the kernel is traced; use nl.while_loop or nl.fori_loop")
    condition = register_alloc(register)
    trace.bare_loops.append((site, condition, Variables(frame)))
    open_loop(condition._cell)
    return True


@composed("each engine keeps the order written")
@contextmanager
def no_reorder() -> Iterator[None]:
    """Asks that the instructions of a block run in the order written."""
    trace = current()
    before = trace.set_in_order(True)
    try:
        yield
    finally:
        trace.set_in_order(before)
