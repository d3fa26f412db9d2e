"""The lowerings that JAX leaves to each platform.

A callback is lowered as it is for the CPU, to a custom call that the partitioner knows. The PJRT library runs it on the
host, between NEFFs. It reaches callback `n` through PJRT's own channels: it sends all operands as one array of bytes on
channel `2 n + 1`, and receives all results as another on channel `2 n + 2`. Each ends in a spare byte, because a
channel cannot carry nothing.
"""

import functools
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from jax._src import callback, checkify, core, debugging, dtypes, sharding_impls
from jax._src.interpreters import mlir
from jax._src.lax import windowed_reductions
from jax._src.lib import xla_client
from jax._src.pickle_util import dumps

from .. import _native
from .._errors import UnsupportedError
from . import PLATFORM, pooling

# jaxlib numbers channels in 16 bits.
_MOST_CALLBACKS = 2**15 - 1


def register() -> None:
    mlir.register_lowering(debugging.debug_callback_p, debugging.debug_callback_lowering, PLATFORM, cacheable=False)
    mlir.register_lowering(debugging.debug_print_p, debugging.debug_print_lowering_rule, PLATFORM, cacheable=False)
    mlir.register_lowering(checkify.check_p, checkify.check_lowering_rule, PLATFORM, cacheable=False)
    mlir.register_lowering(windowed_reductions.select_and_scatter_add_p, _lower_pooling_gradient, PLATFORM)
    # Every kind of callback goes through this function, which refuses the platforms that it does not know.
    callback.emit_python_callback = functools.partial(_emit_callback, callback.emit_python_callback)


def _lower_pooling_gradient(context: Any, *operands: Any, **parameters: Any) -> Any:
    # With explicit shardings JAX itself keeps windows on one device.
    is_explicit = bool(context.avals_in[1].sharding.mesh.explicit_axes)
    if _is_partitioned_automatically(context.module_context.axis_context) and not is_explicit:
        return mlir.lower_fun(pooling.scatter_to_chosen, multiple_results=False)(context, *operands, **parameters)
    usual = functools.partial(windowed_reductions._select_and_scatter_add_impl, expand_padding=False)
    return mlir.lower_fun(usual, multiple_results=False)(context, *operands, **parameters)


def _emit_callback(
    emit: Callable[..., Any],
    context: Any,
    function: Callable[..., Any],
    token: Any,
    operands: Sequence[Any],
    operand_avals: Sequence[Any],
    result_avals: Sequence[Any],
    **options: Any,
) -> Any:
    module = context.module_context
    if tuple(module.platforms) != (PLATFORM,):
        return emit(context, function, token, operands, operand_avals, result_avals, **options)
    if options.pop("partitioned", False) and _is_partitioned_automatically(module.axis_context):
        raise UnsupportedError("not supported: a callback with partitioned=True; call it inside jax.shard_map")
    index = len(module.host_callbacks)
    if index >= _MOST_CALLBACKS:
        raise UnsupportedError(f"not supported: more than {_MOST_CALLBACKS} callbacks in one computation")
    on_cpu = context.replace(module_context=module.replace(platforms=("cpu",), backend=None))
    results, new_token, checked = emit(on_cpu, function, token, operands, operand_avals, result_avals, **options)
    given = [*map(_host_type, operand_avals)]
    starts = [0, *accumulate(dtype.itemsize * int(np.prod(shape)) for dtype, shape in given)]

    def on_bytes(packed: np.ndarray) -> tuple[np.ndarray]:
        arrays = [
            packed[start:end].copy().view(dtype).reshape(shape)
            for (dtype, shape), start, end in zip(given, starts, starts[1:], strict=False)
        ]
        answers = checked(None, *arrays)[1:] if token else checked(*arrays)
        return (np.frombuffer(b"".join(np.asarray(answer).tobytes() for answer in answers) + b"\0", np.uint8),)

    returned = sum(dtype.itemsize * int(np.prod(shape)) for dtype, shape in map(_host_type, result_avals))
    module.host_callbacks[index] = module.get_backend().make_python_callback_from_host_send_and_recv(
        _interruptible(on_bytes),
        [_bytes_shape(starts[-1])],
        [_bytes_shape(returned)],
        [2 * index + 1],
        [2 * index + 2],
        dumps,
    )
    return results, new_token, checked


def _interruptible(function: Callable[[np.ndarray], Any]) -> Callable[[np.ndarray], Any]:
    """Ctrl-C in a callback is to reach the caller as itself, and not as the callback's failure."""

    def guarded(packed: np.ndarray) -> Any:
        try:
            return function(packed)
        except (KeyboardInterrupt, SystemExit) as interruption:
            _native.hold_interruption(interruption)
            raise

    return guarded


def _is_partitioned_automatically(axes: Any) -> bool:
    return isinstance(axes, sharding_impls.ShardingContext) and axes.num_devices > 1


def _host_type(aval: Any) -> tuple[np.dtype, tuple[int, ...]]:
    physical = core.physical_aval(aval)
    return np.dtype(bool if physical.dtype == dtypes.float0 else physical.dtype), physical.shape


def _bytes_shape(count: int) -> Any:
    return xla_client.Shape.array_shape(np.dtype(np.uint8), (count + 1,))
