"""Loops that tracing unrolls, and loops and branches that run on the chip."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from numbers import Integral
from typing import Any

import numpy as np

from .._core import NkiTensor, close_scope, open_branch, open_loop, other_branch
from .._dtypes import int32, uint32
from .._errors import caller, fail
from .._numbers import integer, is_number
from .._status import composed, native
from .._tensor import RunTimeValue
from .._trace import current
from ..isa._counting import counted
from ..isa._registers import VirtualRegister, register_alloc, register_move
from ..isa._scalars import NkiScalar, on_every_engine, scalar_of
from ..isa._words import compute_into, computed
from ._carried import Variables, call_body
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


def _step(step: Any) -> int:
    if isinstance(step, RunTimeValue) or not 0 < integer(step, "`step`") < 2**31:
        fail(f"`step` must be a positive integer that is known while the kernel is traced, not {step!r}")
    return int(step)


def _rounds(start: Any, stop: Any, step: Any) -> Iterator[NkiScalar]:
    if not all(isinstance(bound, RunTimeValue) or is_number(bound) for bound in (start, stop)):
        fail(f"the bounds must be integers, scalars or registers, not {start!r} and {stop!r}")
    return map(NkiScalar, counted(start, stop, _step(step)))


@native("`branch`, `label`")
def dynamic_range(start: Any, stop: Any = None, step: int = 1) -> Iterator[VirtualRegister]:
    """A loop that runs on the chip. Its bounds may be registers, and its variable is one."""
    start, stop = (0, start) if stop is None else (start, stop)
    return _dynamic_range(_rounds(start, stop, step))


def _dynamic_range(loop: Iterator[NkiScalar]) -> Iterator[VirtualRegister]:
    variables = Variables(caller()[0])
    for index in loop:
        variable = register_alloc(index)
        variable._frozen = True
        yield variable
        variables.refuse_carried()


@native("`branch`, `label`")
def fori_loop(
    lower: Any, upper: Any, body_fun: Callable[[Any], Any], step: int = 1, unroll: bool | None = None
) -> None:
    """Calls `body_fun(i)` in a loop that runs on the chip, unless it is to be unrolled."""
    if unroll:
        if isinstance(lower, RunTimeValue) or isinstance(upper, RunTimeValue):
            fail("with `unroll`, the bounds must be known while the kernel is traced")
        for value in range(integer(lower, "`lower`"), integer(upper, "`upper`"), _step(step)):
            body_fun(scalar_of(value))
        return
    takes_registers = isinstance(lower, VirtualRegister) or isinstance(upper, VirtualRegister)
    for index in _rounds(lower, upper, step):
        call_body(body_fun, register_alloc(index) if takes_registers else index)


def _condition(name: str, value: Any) -> NkiTensor:
    if isinstance(value, bool) or not (isinstance(value, RunTimeValue) or is_number(value)):
        fail(f"{name} must be a register, a scalar or an integer, not {value!r}")
    return on_every_engine(name, value, (int32,))


@native("`branch`, `label`")
def while_loop(init: Any, body_fun: Callable[[Any], Any]) -> None:
    """`r = init`, then on the chip `while r: r = body_fun(r)`."""
    condition = computed("add", _condition("`init`", init), 0, int32)
    open_loop(condition)
    given = NkiScalar(computed("add", condition, 0, int32))
    following = call_body(body_fun, register_alloc(given) if isinstance(init, VirtualRegister) else given)
    compute_into(condition, "add", _condition("what `body_fun` returns", following), 0)
    close_scope()


@native("`branch`, `label`")
def if_else(cond: Any, then_fn: Callable[[], Any], else_fn: Callable[[], Any] | None = None) -> None:
    """Calls `then_fn()` if `cond` is not 0, or else `else_fn()`. A scalar decides on the chip."""
    if not isinstance(cond, RunTimeValue):
        if not isinstance(cond, Integral | np.bool_):
            fail(f"`cond` must be a scalar, an integer or a truth value, not {cond!r}")
        if branch := then_fn if cond else else_fn:
            _refuse_result(branch())
        return
    open_branch(on_every_engine("`cond`", cond, (int32, uint32)))
    _refuse_result(call_body(then_fn))
    if else_fn is not None:
        other_branch()
        _refuse_result(call_body(else_fn))
    close_scope()


def _refuse_result(result: Any) -> None:
    if isinstance(result, NkiTensor | RunTimeValue):
        fail("a branch cannot return a value; have both write to one tile")


def test_register(register: VirtualRegister) -> bool:
    """Traces `while register:`. The first test opens the loop and lets the body run once; the second closes it."""
    (frame, _) = caller()
    trace = current()
    site = (id(frame), frame.f_lineno)
    if trace.bare_loops and trace.bare_loops[-1][0] == site:
        _, condition, variables = trace.bare_loops.pop()
        variables.refuse_carried()
        register_move(condition, register)
        close_scope()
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
