"""Running a kernel with no framework, on one rank or on several."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from .._ranks import on_ranks
from ._arguments import leaves_of
from ._compiled import CompiledKernel
from ._errors import fail
from ._kernel import jit
from ._looking import Job, simulating
from ._numbers import integer

_Inputs = tuple[tuple[Any, ...], dict[str, Any]]


class MultiRankExecutionError(Exception):
    """Some ranks failed. `rank_failures` has the exception of each."""

    __module__ = "nki"

    def __init__(self, rank_failures: dict[int, Exception]) -> None:
        super().__init__(rank_failures)
        self.rank_failures = rank_failures

    def __str__(self) -> str:
        return "\n".join(
            f"rank {rank}: {type(why).__name__}: {why}" for rank, why in sorted(self.rank_failures.items())
        )


def execute(kernel: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Compiles a kernel or a plain function, and runs it."""
    return jit(kernel)(*args, **kwargs)


def _in_rank_order(world_size: int, per_rank_inputs: Any) -> list[_Inputs]:
    if integer(world_size, "`world_size`") < 1:
        fail(f"`world_size` must be at least 1, not {world_size}")
    if isinstance(per_rank_inputs, Sequence):
        per_rank_inputs = dict(enumerate(per_rank_inputs))
    is_complete = isinstance(per_rank_inputs, Mapping) and len(per_rank_inputs) == world_size
    if not is_complete or set(per_rank_inputs) != set(range(world_size)):
        fail(f"`per_rank_inputs` must have one entry for each rank from 0 to {world_size - 1}")
    pairs = [per_rank_inputs[rank] for rank in range(world_size)]
    for rank, pair in enumerate(pairs):
        if not isinstance(pair, tuple | list) or [*map(type, pair)] != [tuple, dict]:
            fail(f"the inputs of rank {rank} must be a pair (args, kwargs), of a tuple and a dict")
    return pairs


def _refuse_unlike(compiled: list[CompiledKernel]) -> None:
    for rank, own in enumerate(compiled):
        if own._program.digest != compiled[0]._program.digest:
            fail(
                f"every rank runs the same program, but the arguments of rank {rank} give another than rank 0's; "
                "only the contents of arrays may differ"
            )


def multi_rank_execute(
    kernel: Callable[..., Any], *, world_size: int, per_rank_inputs: Mapping[int, _Inputs] | Sequence[_Inputs]
) -> list[Any]:
    """Runs one kernel on each rank's `(args, kwargs)`, and gives each rank's results."""
    launched = jit(kernel)
    inputs = _in_rank_order(world_size, per_rank_inputs)
    return _run_together([launched.compile(*args, **kwargs) for args, kwargs in inputs])


def _run_together(compiled: list[CompiledKernel]) -> list[Any]:
    _refuse_unlike(compiled)
    failures: dict[int, Exception] = {}

    def run(rank: int) -> Any:
        try:
            return compiled[rank].run()
        except Exception as error:
            failures[rank] = error
            raise

    try:
        return on_ranks(len(compiled), run)
    except Exception as error:
        if not failures:
            raise
        raise MultiRankExecutionError(failures) from error


def multi_rank_simulate(
    kernel: Callable[..., Any], *, world_size: int, per_rank_inputs: Mapping[int, _Inputs] | Sequence[_Inputs]
) -> list[Any]:
    """As `multi_rank_execute`, and `print` and a debugger show each rank's values."""
    launched = jit(kernel)
    inputs = _in_rank_order(world_size, per_rank_inputs)
    signature = inspect.signature(launched.func)
    leaves = [leaves_of(signature.bind(*args, **kwargs).arguments) for args, kwargs in inputs]
    compiled = []
    for rank, (args, kwargs) in enumerate(inputs):
        with simulating(Job(leaves, rank)):
            compiled.append(launched.compile(*args, **kwargs))
    return _run_together(compiled)
