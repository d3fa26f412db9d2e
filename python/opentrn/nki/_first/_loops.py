"""The rules that the vendor's loops have and Python's lack.

Its compiler runs a loop's Python once, with a symbol for the index. So a tensor lives no longer than the round that
made it, an index cannot count from the end in some rounds only, and the rounds of `affine_range` may run in any order.
Each check here may miss a breach, and reports none that did not happen.
"""

import sys
from typing import TYPE_CHECKING, Any

from ._indices import LoopIndex
from ._launch import Launch
from ._sites import user_frame, variables_of_indices
from ._tracer import not_portable

if TYPE_CHECKING:
    from ._tensor import Tensor


def _is_located(view: "Tensor") -> bool:
    """Whether its offset names its first element. Of tiles that the kernel places, the kernel orders the uses."""
    memory = view.memory
    return view.dynamic is None and view.dtype is memory.dtype and memory.placement is None


def has_ended(view: "Tensor") -> bool:
    """Whether the round that made its tensor is over."""
    born = view.memory.born
    return bool(born) and born[-1][0].ended != born[-1][1]


def check_use(view: "Tensor") -> None:
    """Two views are known to meet if they start at the same element."""
    memory = view.memory
    if has_ended(view):
        not_portable("tensor-outside-loop")
    for loop, number in memory.overwritten.get(view.offset, ()):
        if loop.ended != number:
            if loop.is_affine and loop in memory.launch.rounds and _is_located(view):
                not_portable("dependent-rounds")
            break


def note_overwrite(view: "Tensor") -> None:
    """Of a write to all of a view, unless it adds to what is there."""
    memory = view.memory
    if memory.born is not memory.launch.moment and _is_located(view):
        check_use(view)
        memory.overwritten[view.offset] = memory.launch.moment


def with_loop_indices(launch: Launch, parts: tuple[Any, ...]) -> tuple[Any, ...]:
    """Marks each integer of the kernel's subscript that is computed from the variable of an open loop."""
    frame, _ = user_frame(sys._getframe())
    counters = {loop.site.variable for loop in launch.rounds if loop.site.code is frame.f_code}
    variables = variables_of_indices(frame)
    if len(variables) != len(parts):
        return parts
    pairs = zip(parts, variables, strict=True)
    return tuple(LoopIndex(part) if type(part) is int and names & counters else part for part, names in pairs)
