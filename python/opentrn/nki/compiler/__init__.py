"""Requests to the vendor's compiler, and its way to compile a kernel without running it."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from .._config import (
    AddressRotation,
    Allocation,
    AllocationMode,
    CompileConfig,
    OptLevel,
    SchedulingHeuristic,
    SpecializationConfig,
)
from ..language import no_reorder, psum, sbuf
from . import frontend


def skip_middle_end_transformations(func: Callable[..., Any] | None = None) -> Any:
    """Has no effect: no pass here rewrites a kernel's loops or layouts."""
    return skip_middle_end_transformations if func is None else func


def enable_stack_allocator(func: Callable[..., Any] | None = None, log_level: int = 50) -> Any:
    """Has no effect: there is one allocator, which places tiles by their lifetimes."""
    return enable_stack_allocator if func is None else func


def allocation_scope() -> AbstractContextManager[None]:
    """Has no effect: a tile's memory is free again after its last use."""
    return nullcontext()


def multi_buffer(factor: int = 2) -> None:
    """A directive for a loop. It has no effect: each iteration's tiles are separate already."""
