"""The device's kernels for the operators of `c10d`, through which every call of a process group passes.

PyTorch lets no Python class be a back end, so a group gets an empty one that refuses all work, and these kernels take
the place of those that would call it. Functional collectives, DDP and compiled graphs all end here.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch._C import _distributed_c10d as c10d
from torch._C._dynamo import eval_frame

from ..._errors import UnsupportedError
from ..device import pending
from . import collectives, job, messages, pinning
from .job import group_of

Tensors = list[Tensor]
Boxed: TypeAlias = torch.ScriptObject
Kernel = Callable[..., Any]

_library = torch.library.Library("c10d", "IMPL")
_aten = torch.library.Library("aten", "IMPL")
_KERNELS: dict[str, Kernel] = {}


def _kernel(name: str) -> Callable[[Kernel], Kernel]:
    """Every operator's last arguments say whether to wait and for how long, and are left out."""
    return functools.partial(_KERNELS.setdefault, name)


def _done(results: Any) -> Boxed:
    future: torch.futures.Future[Any] = torch.futures.Future()
    future.set_result(results)
    return c10d._create_work_from_future(future).boxed()


def _reduction(boxed: Boxed) -> str:
    name = c10d.ReduceOp.RedOpType(boxed.op()).name
    if name == "PREMUL_SUM":
        # PyTorch does not show its factor to a kernel in Python.
        raise UnsupportedError("not supported: ReduceOp.PREMUL_SUM. Multiply first, and then use ReduceOp.SUM")
    return name


@_kernel("allreduce_")
def _all_reduce(tensors: Tensors, group: Boxed, op: Boxed, *_: Any) -> tuple[Tensors, Boxed]:
    [tensor] = tensors
    collectives.all_reduce(group_of(group), tensor, _reduction(op))
    return tensors, _done(tensors)


@_kernel("allreduce_coalesced_")
def _all_reduce_each(tensors: Tensors, group: Boxed, op: Boxed, *_: Any) -> Boxed:
    for tensor in tensors:
        collectives.all_reduce(group_of(group), tensor, _reduction(op))
    return _done(tensors)


@_kernel("reduce_")
def _reduce(tensors: Tensors, group: Boxed, op: Boxed, root: int, *_: Any) -> Boxed:
    [tensor] = tensors
    collectives.reduce(group_of(group), tensor, _reduction(op), root)
    return _done(tensors)


@_kernel("broadcast_")
def _broadcast(tensors: Tensors, group: Boxed, root: int, *_: Any) -> tuple[Tensors, Boxed]:
    [tensor] = tensors
    collectives.broadcast(group_of(group), tensor, root)
    return tensors, _done(tensors)


@_kernel("allgather_")
def _all_gather(outputs: list[Tensors], inputs: Tensors, group: Boxed, *_: Any) -> tuple[list[Tensors], Boxed]:
    for pieces, part in zip(outputs, inputs, strict=True):
        collectives.all_gather(group_of(group), pieces, part)
    return outputs, _done(outputs[0])


@_kernel("allgather_coalesced_")
def _all_gather_each(outputs: list[Tensors], inputs: Tensors, group: Boxed, *_: Any) -> Boxed:
    """There is a list of outputs for each rank."""
    for part, *pieces in zip(inputs, *outputs, strict=True):
        collectives.all_gather(group_of(group), pieces, part)
    return _done([piece for pieces in outputs for piece in pieces])


@_kernel("_allgather_base_")
def _all_gather_single(whole: Tensor, part: Tensor, group: Boxed, *_: Any) -> tuple[Tensor, Boxed]:
    return whole, _all_gather_singles([whole], [part], group)


@_kernel("allgather_into_tensor_coalesced_")
def _all_gather_singles(wholes: Tensors, parts: Tensors, group: Boxed, *_: Any) -> Boxed:
    for whole, part in zip(wholes, parts, strict=True):
        collectives.all_gather_single(group_of(group), whole, part)
    return _done(wholes)


@_kernel("gather_")
def _gather(outputs: list[Tensors], inputs: Tensors, group: Boxed, root: int, *_: Any) -> Boxed:
    [part] = inputs
    pieces = outputs[0] if outputs else []
    collectives.gather(group_of(group), pieces, part, root)
    return _done(pieces)


@_kernel("scatter_")
def _scatter(outputs: Tensors, inputs: list[Tensors], group: Boxed, root: int, *_: Any) -> tuple[Tensors, Boxed]:
    [part] = outputs
    collectives.scatter(group_of(group), part, inputs[0] if inputs else [], root)
    return outputs, _done(outputs)


@_kernel("reduce_scatter_")
def _reduce_scatter(outputs: Tensors, inputs: list[Tensors], group: Boxed, op: Boxed, *_: Any) -> tuple[Tensors, Boxed]:
    for part, pieces in zip(outputs, inputs, strict=True):
        collectives.reduce_scatter(group_of(group), part, pieces, _reduction(op))
    return outputs, _done(outputs)


@_kernel("_reduce_scatter_base_")
def _reduce_scatter_single(part: Tensor, whole: Tensor, group: Boxed, op: Boxed, *_: Any) -> tuple[Tensor, Boxed]:
    return part, _reduce_scatter_singles([part], [whole], group, op)


@_kernel("reduce_scatter_tensor_coalesced_")
def _reduce_scatter_singles(parts: Tensors, wholes: Tensors, group: Boxed, op: Boxed, *_: Any) -> Boxed:
    for part, whole in zip(parts, wholes, strict=True):
        collectives.reduce_scatter_single(group_of(group), part, whole, _reduction(op))
    return _done(parts)


@_kernel("alltoall_")
def _all_to_all(outputs: Tensors, inputs: Tensors, group: Boxed, *_: Any) -> tuple[Tensors, Boxed]:
    collectives.all_to_all(group_of(group), outputs, inputs)
    return outputs, _done(outputs)


@_kernel("alltoall_base_")
def _all_to_all_single(
    output: Tensor, input: Tensor, group: Boxed, output_rows: list[int], input_rows: list[int], *_: Any
) -> Boxed:
    collectives.all_to_all_single(group_of(group), output, input, output_rows, input_rows)
    return _done([output])


@_kernel("barrier")
def _barrier(_tensor: Tensor, group: Boxed, *_: Any) -> Boxed:
    pending.flush()
    group_of(group).agree("barrier")
    return _done([])


@_kernel("send")
def _send(tensors: Tensors, group: Boxed, peer: int, tag: int) -> Boxed:
    [tensor] = tensors
    messages.send(group_of(group), tensor, peer, tag)
    return _done(tensors)


@_kernel("recv_")
def _receive(tensors: Tensors, group: Boxed, peer: int, tag: int) -> Boxed:
    [tensor] = tensors
    return messages.Receive(group_of(group), tensor, peer, tag).boxed()


@_kernel("recv_any_source_")
def _receive_from_anyone(*_: Any) -> None:
    raise UnsupportedError("not supported: a receive from any rank, which the chip does not have. Give it `src`")


def _call(kernel: Kernel, /, *arguments: Any) -> Any:
    with pending.lock, torch.no_grad():
        try:
            return kernel(*arguments)
        finally:
            job.drain()


@functools.cache
def _register() -> None:
    torch.neuron.init()
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(_call.__code__, eval_frame._FrameExecStrategy(skip, skip))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for name, kernel in _KERNELS.items():
            _library.impl(name, functools.partial(_call, kernel), "PrivateUse1", allow_override=True)
        pinning.register(_aten)
    # A process has one device, so there is no other that it could mean.
    warnings.filterwarnings("ignore", r"barrier\(\): using the device under current context")


def create_backend(options: Any) -> c10d.Backend:
    _register()
    job.join(options)
    refusing = c10d.FakeProcessGroup.Options()
    refusing.error_on_collective = True
    return c10d.FakeProcessGroup._create_internal(options.group_rank, options.group_size, refusing)
