"""The counted loop on the chip, of which the kernel's own loops are made."""

from collections.abc import Iterator
from typing import Any

from .._core import NkiTensor, apply_exactly, close_scope, copy, open_loop, tile
from .._dtypes import int32, uint32
from ._scalars import on_every_engine
from ._words import computed


def counted(start: Any, stop: Any, step: int) -> Iterator[NkiTensor]:
    """Yields once, inside the loop, a word that holds the round's value."""
    counter = computed("add", on_every_engine("the lower bound", start, (int32,)), 0, int32)
    limit = computed("add", on_every_engine("the upper bound", stop, (int32,)), 0, int32)
    # The rounds are counted down, since the value after the last may be past the largest int32. The span is unsigned.
    span = computed("subtract", computed("subtract", limit, counter, int32), 1, int32)
    rounds = computed("add", computed("divide", span._as(uint32), step, uint32)._as(int32), 1, int32)
    left = computed("multiply", rounds, computed("lt", counter, limit, int32), int32)
    open_loop(left)
    # Each step through registers costs a load and a store, so a round does its own counting on the compute engines.
    index = tile((1, 1), int32)
    copy(index, counter)
    yield index
    apply_exactly(counter, counter, ("add", step, False))
    apply_exactly(left, left, ("add", -1, False))
    close_scope()
