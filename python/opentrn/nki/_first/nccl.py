"""`neuronxcc.nki.nccl`: collectives between ranks. The vendor never documented it, so it follows public kernels."""

from collections.abc import Callable, Sequence
from typing import Any

from .. import collectives
from .. import isa as nisa
from .. import language as nl
from ._arithmetic import operator
from ._tensor import Tensor
from ._tracer import fail

Groups = Sequence[Sequence[int]]


def _exchange(srcs: Sequence[Tensor], dsts: Sequence[Tensor], issue: Callable[[list[Any], list[Any]], Any]) -> None:
    """Each tensor goes through one of its own in HBM, since a collective takes no view, input or output."""
    if len(srcs) != len(dsts) or not all(type(each) is Tensor for each in (*srcs, *dsts)):
        fail("`srcs` and `dsts` must be lists of as many tensors")
    for src, dst in zip(srcs, dsts, strict=True):
        values = src.read()
        sent = nl.ndarray(values.shape, values.dtype, nl.shared_hbm)
        received = nl.ndarray(dst.as_tile().shape, values.dtype, nl.shared_hbm)
        nisa.dma_copy(sent, values)
        issue([sent], [received])
        nisa.dma_copy(dst.write(), received)


def all_reduce(op: Any, srcs: Sequence[Tensor], dsts: Sequence[Tensor], replica_groups: Groups, **_hints: Any) -> None:
    """Each rank gets the sum, maximum or minimum of its group's tensors."""
    group = collectives.ReplicaGroup(replica_groups)
    _exchange(srcs, dsts, lambda sent, received: collectives.all_reduce(sent, received, group, operator(op)))


def all_gather(
    op: Any = None,
    srcs: Sequence[Tensor] = (),
    dsts: Sequence[Tensor] = (),
    replica_groups: Groups = (),
    all_gather_dim: int = 0,
    **_hints: Any,
) -> None:
    """Each rank gets its group's tensors, joined along a dimension."""
    group = collectives.ReplicaGroup(replica_groups)
    count = len(replica_groups[0])
    joined = [_in_parts(dst, all_gather_dim, count) for dst in dsts]
    parts = [src.expand_dims(0) for src in srcs]
    _exchange(parts, joined, lambda sent, received: collectives.all_gather(sent, received, group, 0))


def reduce_scatter(
    op: Any,
    srcs: Sequence[Tensor],
    dsts: Sequence[Tensor],
    replica_groups: Groups,
    reduce_scatter_dim: int = 0,
    **_hints: Any,
) -> None:
    """Each rank gets its part, along a dimension, of the reduction of its group's tensors."""
    group = collectives.ReplicaGroup(replica_groups)
    joined = [_in_parts(src, reduce_scatter_dim, len(replica_groups[0])) for src in srcs]
    parts = [dst.expand_dims(0) for dst in dsts]
    _exchange(joined, parts, lambda sent, received: collectives.reduce_scatter(sent, received, group, 0, operator(op)))


def all_to_all(
    op: Any = None,
    srcs: Sequence[Tensor] = (),
    dsts: Sequence[Tensor] = (),
    replica_groups: Groups = (),
    split_dimension: int = 0,
    concat_dimension: int = 0,
    **_hints: Any,
) -> None:
    """Each rank splits its tensor among its group, and joins what it gets."""
    group = collectives.ReplicaGroup(replica_groups)
    count = len(replica_groups[0])
    split = [_in_parts(src, split_dimension, count) for src in srcs]
    joined = [_in_parts(dst, concat_dimension, count) for dst in dsts]
    _exchange(split, joined, lambda sent, received: collectives.all_to_all(sent, received, group, 0))


def collective_permute(*, dst: Tensor, src: Tensor, source_target_pairs: Any, **_hints: Any) -> None:
    """Each source rank's tensor goes to its target rank."""
    _exchange([src], [dst], lambda sent, received: collectives.collective_permute(sent, received, source_target_pairs))


def _in_parts(tensor: Tensor, dim: int, count: int) -> Tensor:
    """A view whose first dimension counts the ranks' parts along `dim`."""
    if type(tensor) is not Tensor or tensor.memory.on_chip:
        fail(f"this collective takes tensors in HBM, not {tensor!r}")
    shape = tensor.shape
    if not 0 <= dim < len(shape) or shape[dim] % count:
        fail(f"dimension {dim} of shape {shape} cannot be split among {count} ranks")
    split = tensor.reshape((*shape[:dim], count, shape[dim] // count, *shape[dim + 1 :]))
    return split.permuted([dim, *range(dim), *range(dim + 1, split.ndim)])
