"""Loops, the launch grid, and printing."""

import dis
import operator
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack
from functools import lru_cache
from math import prod
from types import CodeType
from typing import Any

from ... import isa as nisa
from ... import language as nl
from ..._numbers import integer
from .. import _arithmetic, _jobs, _moves
from .._indexing import Slice
from .._indices import Condition, LoopIndex, boxes_of
from .._launch import Round, active, current
from .._memory import SBUF
from .._tensor import Tensor, as_shape
from .._tracer import fail


def _keep_kind(kind: type, result: type, names: str) -> None:
    def keeping(method: Callable[..., Any]) -> Callable[..., Any]:
        def apply(*operands: Any) -> Any:
            value = method(*operands)
            return value if value is NotImplemented else result(value)

        return apply

    for name in names.split():
        setattr(kind, f"__{name}__", keeping(getattr(int, f"__{name}__")))


_keep_kind(LoopIndex, LoopIndex, "add radd sub rsub mul rmul floordiv mod neg")
_keep_kind(LoopIndex, Condition, "lt le gt ge eq ne")
_keep_kind(Condition, Condition, "and rand or ror xor rxor")


@lru_cache(maxsize=256)
def _inverts(code: CodeType) -> bool:
    return dis.opmap["UNARY_INVERT"] in code.co_code[::2]


class Loop:
    """A range that is unrolled. Its indices are plain integers, which are faster, unless its function uses `~`."""

    def __init__(self, bounds: tuple[Any, ...], code: CodeType, directives: Any, is_affine: bool) -> None:
        self._range = range(*[integer(bound, "a bound of a loop") for bound in bounds])
        self._code = code
        self._is_affine = is_affine
        given = directives if isinstance(directives, list | tuple) else [directives]
        self._directives = [each for each in given if isinstance(each, AbstractContextManager)]

    def __len__(self) -> int:
        return len(self._range)

    def __reversed__(self) -> Iterator[int]:
        return self._rounds(self._range[::-1])

    def __iter__(self) -> Iterator[int]:
        return self._rounds(self._range)

    def _rounds(self, values: range) -> Iterator[int]:
        launch = active.get()
        if launch is None:
            yield from values
            return
        kind = LoopIndex if len(values) and _inverts(self._code) else operator.index
        loop = Round(launch.sites.here()[0], self._is_affine)
        launch.rounds.append(loop)
        try:
            with ExitStack() as stack:
                for directive in self._directives:
                    stack.enter_context(directive)
                for value in values:
                    loop.seen.clear()
                    launch.follow_loops()
                    yield kind(value)
                    launch.settle()
                    loop.ended += 1
        finally:
            # After a `break`, the last round ends here.
            loop.ended += 1
            launch.rounds.remove(loop)
            launch.follow_loops()


def affine_range(*bounds: int, directives: Any = (), **_hints: Any) -> Loop:
    """A loop whose rounds do not depend on each other, but for sums. They run in order."""
    return Loop(bounds, sys._getframe(1).f_code, directives, is_affine=True)


def sequential_range(*bounds: int, directives: Any = (), **_hints: Any) -> Loop:
    """A loop whose rounds depend on each other."""
    return Loop(bounds, sys._getframe(1).f_code, directives, is_affine=False)


def static_range(*bounds: int) -> range:
    """Python's `range`."""
    return range(*bounds)


def ds(start: Any, size: int) -> Slice:
    """A slice by start and size. The start may be a tile of one element."""
    return Slice(start, size if type(size) is int else integer(size, "the size"))


def _axis(axis: Any) -> int:
    rank = max(len(current().grid), 1)
    if not 0 <= integer(axis, "an axis") < rank:
        fail(f"the launch grid has no axis {axis}; launch the kernel as kernel[{', '.join(['n'] * (axis + 1))}](...)")
    return int(axis)


def program_id(axis: int) -> int:
    """This program's position along an axis of the launch grid."""
    position = (current().program or (0,))[_axis(axis)]
    return LoopIndex(position) if _inverts(sys._getframe(1).f_code) else position


def num_programs(axes: Any = None) -> int:
    """How many programs there are along some axes of the launch grid, or in all of it."""
    sizes = [prod(size for size, _ in factors) for factors in current().grid] or [1]
    return prod(sizes if axes is None else [sizes[_axis(axis)] for axis in as_shape(axes)])


def program_ndim() -> int:
    """How many axes the launch grid has."""
    return len(current().grid)


def all_reduce(x: Any, op: Any, program_axes: Any, *, dtype: Any = None, mask: Any = None, **_hints: Any) -> Tensor:
    """Combines a tile of the programs along some axes of the launch grid, each of which has a core to itself."""
    launch = current()
    tile = _jobs.operand("x", x)
    axes = {_axis(axis) for axis in as_shape(program_axes)}
    factors = [factor for axis, each in enumerate(launch.grid) if axis in axes for factor in each if factor[0] > 1]
    if not factors:
        return _jobs.result(_moves.copying(tile, dtype, mask))
    if not all(over_cores for _, over_cores in factors):
        fail("not supported: a reduction over programs that run on the same core; launch that axis as nl.nc(2)")
    ours = _moves.copied(tile)
    theirs = Tensor.declared(launch, SBUF, tile.dtype, tile.shape)
    core = nl.program_id(0)
    nisa.sendrecv(ours.read(), theirs.write(), 1 - core, 1 - core, 0)
    return _jobs.result(
        _arithmetic.binary(_arithmetic.name_of(op), *((theirs, ours) if core else (ours, theirs)), dtype, mask)
    )


def device_print(prefix: str, x: Any, *, mask: Any = None, **_hints: Any) -> None:
    """Prints a tensor's value at this point of the kernel, when the run ends."""
    tensor = x if type(x) is Tensor else _jobs.computed(_arithmetic.counting(x, None))
    for (part,) in _moves.pieces((tensor,), boxes_of(mask, tensor.shape)):
        nl.device_print(prefix, _jobs.in_sbuf(part.read()))
