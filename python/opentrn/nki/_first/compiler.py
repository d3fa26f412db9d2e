"""`neuronxcc.nki.compiler`: direct allocation, and requests to the vendor's compiler."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from .. import language as nl
from ..compiler import allocation_scope, enable_stack_allocator, multi_buffer, skip_middle_end_transformations
from ._kernel import jit
from ._memory import PSUM as psum
from ._memory import SBUF as sbuf

__all__ = [
    "allocation_scope",
    "enable_stack_allocator",
    "force_auto_alloc",
    "multi_buffer",
    "no_reorder",
    "psum",
    "sbuf",
    "skip_middle_end_transformations",
]


def force_auto_alloc(func: Callable[..., Any] | None = None) -> Any:
    """Leaves every place to the compiler, whatever the kernel asks for."""
    return force_auto_alloc if func is None else jit(func, mode=None, force_auto_alloc=True)


@contextmanager
def no_reorder() -> Iterator[None]:
    """Asks that the instructions of a block, or of a loop that has this among its `directives`, stay in order."""
    with nl.no_reorder():
        yield
