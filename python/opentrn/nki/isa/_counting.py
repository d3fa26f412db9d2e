"""The counted loop on the chip, of which the kernel's own loops are made."""

from collections.abc import Iterator
from typing import Any

from .._core import NkiTensor, close_scope, open_loop
from .._dtypes import int32
from ._scalars import on_every_engine
from ._words import compute_into, computed


def counted(start: Any, stop: Any, step: int) -> Iterator[NkiTensor]:
    """Yields once, inside the loop, a word that holds the round's value."""
    counter = computed("add", on_every_engine("the lower bound", start, (int32,)), 0, int32)
    limit = computed("add", on_every_engine("the upper bound", stop, (int32,)), 0, int32)
    more = computed("lt", counter, limit, int32)
    open_loop(more)
    yield computed("add", counter, 0, int32)
    # What is left is compared as unsigned, since the next value itself may be past the largest int32.
    left = computed("subtract", limit, counter, int32)
    compute_into(more, "gt", left._as("uint32"), step)
    compute_into(counter, "add", counter, step)
    close_scope()
