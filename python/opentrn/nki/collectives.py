"""Communication between ranks. `opentrn.on_ranks` runs a kernel on several."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any

import numpy as np

from ._core import (
    NkiInstruction,
    NkiTensor,
    Operand,
    advise,
    allocate,
    as_one_run,
    emit_verified,
    issued,
    not_portable,
    note_written,
    numeric,
    same_dtype,
    tensors,
    transfer,
    walk,
    within_rank,
)
from ._dtypes import uint32
from ._errors import fail
from ._numbers import integer
from ._object import NKIObject
from ._status import composed, native
from ._trace import PRIVATE_HBM, PSUM, SBUF, current
from .isa._common import check_priority, choice, operator
from .isa._registers import VirtualRegister
from .isa._scalars import NkiScalar
from .language._memory import load, shared_constant

__all__ = [
    "ReplicaGroup",
    "all_gather",
    "all_gather_v",
    "all_gather_v_prepare",
    "all_gather_v_trigger",
    "all_reduce",
    "all_to_all",
    "all_to_all_v",
    "all_to_all_v_prepare",
    "all_to_all_v_trigger",
    "collective_permute",
    "collective_permute_implicit",
    "collective_permute_implicit_current_processing_rank_id",
    "collective_permute_implicit_reduce",
    "rank_id",
    "reduce_scatter",
    "rg_partition_op",
    "self_index_in_replica_group",
]

Tensors = Sequence[NkiTensor]
_REDUCTIONS = {"add": "add", "maximum": "max", "minimum": "min"}
_MAX_RANKS = 1 << 20
_RANKS_ON_A_CHIP = 4
_MOST_CHANNELS = 4
# The row of a variable collective's metadata that it writes.
_RECEIVED_COUNTS = 2


class rg_partition_op(Enum):
    """What `ReplicaGroup.from_partition_op` computes of each rank."""

    div = "div"
    mod = "mod"
    bitwise_and = "and"


@dataclass(init=False, unsafe_hash=True)
class ReplicaGroup(NKIObject):
    """Lists of ranks, which must not overlap. A collective takes place within each list."""

    value: tuple[tuple[int, ...], ...]

    def __init__(self, value: Sequence[Sequence[int]]) -> None:
        self.value = _lists_of_ranks(value, "a ReplicaGroup")
        ranks = [rank for group in self.value for rank in group]
        if not ranks or not all(self.value) or len(set(ranks)) < len(ranks):
            fail(f"the lists of a ReplicaGroup must be neither empty nor overlapping, but are {value}")

    @staticmethod
    def from_partition_op(world_size: int, op: rg_partition_op, operand: int) -> "ReplicaGroup":
        """The ranks below `world_size`, in one list for each value of `op(rank, operand)`."""
        op = choice(rg_partition_op, "op", op)
        least = int(op is not rg_partition_op.bitwise_and)
        if not 0 < integer(world_size, "`world_size`") <= _MAX_RANKS or integer(operand, "`operand`") < least:
            fail(f"`world_size` must be from 1 to {_MAX_RANKS} and `operand` at least {least}")
        key = {"div": int.__floordiv__, "mod": int.__mod__, "and": int.__and__}[op.value]
        lists: dict[int, list[int]] = {}
        for rank in range(world_size):
            lists.setdefault(key(rank, int(operand)), []).append(rank)
        return ReplicaGroup(list(lists.values()))


def _lists_of_ranks(value: Any, what: str) -> tuple[tuple[int, ...], ...]:
    if not isinstance(value, list | tuple | range) or not all(isinstance(each, list | tuple | range) for each in value):
        fail(f"{what} takes lists of ranks, such as [[0, 1], [2, 3]], not {value!r}")
    groups: list[Any] = list(value)
    found = tuple(tuple(integer(rank, "a rank") for rank in group) for group in groups)
    if not all(0 <= rank < _MAX_RANKS for group in found for rank in group):
        fail(f"ranks go from 0 to {_MAX_RANKS - 1}, but {what} has {value}")
    return found


def _groups(replica_group: Any) -> tuple[Sequence[Sequence[int]], int]:
    """The groups, and the size of the largest group."""
    if not isinstance(replica_group, ReplicaGroup):
        fail(f"`replica_group` must be a ReplicaGroup, not {replica_group!r}")
    return replica_group.value, max(map(len, replica_group.value))


def _sides(priority: Any, sbuf: bool, single: bool, **lists: Any) -> list[tuple[NkiTensor, ...]]:
    """The nth tensors of the lists, which have been checked."""
    check_priority(priority)
    for name, value in lists.items():
        if not isinstance(value, list | tuple) or not value or (single and len(value) > 1):
            fail(f"`{name}` must be a list of {'one tensor' if single else 'tensors'}, not {value!r}")
        tensors(**{f"{name}[{n}]": tensor for n, tensor in enumerate(value)})
    if len({len(value) for value in lists.values()}) > 1:
        fail(f"`{'` and `'.join(lists)}` must be equally long")
    sides = list(zip(*lists.values(), strict=True))
    places = {tensor.buffer if tensor._on_chip else None for side in sides for tensor in side}
    if PSUM in places or (SBUF in places and (not sbuf or len(places) > 1 or len(sides) > 1)):
        fail("the tensors must all be in HBM" + ", or be one source and one destination in SBUF" * sbuf)
    for side in sides:
        named = dict(zip(lists, side, strict=True))
        same_dtype(**named)
        if SBUF in places:
            within_rank(2, **named)
    return sides


def _plain(tensor: NkiTensor, read: bool = True) -> NkiTensor:
    return as_one_run(tensor, SBUF if tensor._on_chip else PRIVATE_HBM, read)


def _run(tensor: NkiTensor) -> Operand:
    return walk(tensor, [(tensor._elements if tensor._on_chip else tensor.size, 1)])


def _among_ranks(name: str, /, **fields: Any) -> None:
    current().has_collectives = True
    emit_verified(name, **fields)


def _emit(kind: str, src: NkiTensor, dst: NkiTensor, term: NkiTensor | None = None, **fields: Any) -> None:
    result = _plain(dst, read=False)
    note_written(result)
    second = None if term is None else _run(_plain(term))
    _among_ranks("collective", kind=kind, src=_run(_plain(src)), term=second, dst=_run(result), **fields)
    if result is not dst:
        transfer(dst, result)


def _reduction(op: Any, sides: list[tuple[NkiTensor, ...]]) -> str:
    numeric(*(side[0] for side in sides))
    return operator("op", op, _REDUCTIONS)


def _along(collective_dim: Any, allowed: tuple[int, ...], small: NkiTensor, large: NkiTensor, ranks: int) -> int:
    if collective_dim not in allowed:
        fail(f"`collective_dim` is {collective_dim!r}, but must be {' or '.join(map(str, allowed))} here")
    shapes = [[t.shape[0], t._elements] if t._on_chip else [t.size] for t in (small, large)]
    shapes[0][collective_dim] *= ranks
    if shapes[0] != shapes[1]:
        fail(
            f"{ranks} tensors of shape {small.shape} do not make one of {large.shape} along dimension {collective_dim}"
        )
    return int(small._on_chip and collective_dim == 0)


@native("collective2")
def all_reduce(
    srcs: Tensors,
    dsts: Tensors,
    replica_group: ReplicaGroup,
    op: Any,
    priority: int | None = None,
    name: str | None = None,
) -> NkiInstruction:
    """Each rank gets the reduction of its group's sources."""
    sides = _sides(priority, True, False, srcs=srcs, dsts=dsts)
    for src, dst in sides:
        _emit("all_reduce", src, dst, op=_reduction(op, sides), ranks=_groups(replica_group)[0])
    return issued()


@native("collective2")
def all_gather(
    srcs: Tensors,
    dsts: Tensors,
    replica_group: ReplicaGroup,
    collective_dim: int,
    priority: int | None = None,
    name: str | None = None,
) -> NkiInstruction:
    """Each rank gets its group's sources, joined along `collective_dim`."""
    groups, size = _groups(replica_group)
    for src, dst in _sides(priority, True, False, srcs=srcs, dsts=dsts):
        along = _along(collective_dim, (0, 1) if src._on_chip else (0,), src, dst, size)
        _emit("all_gather", src, dst, ranks=groups, along=along)
    return issued()


@native("collective2")
def reduce_scatter(
    srcs: Tensors,
    dsts: Tensors,
    replica_group: ReplicaGroup,
    collective_dim: int,
    op: Any,
    priority: int | None = None,
    name: str | None = None,
) -> NkiInstruction:
    """Each rank gets its own part of the reduction of its group's sources."""
    (groups, size) = _groups(replica_group)
    sides = _sides(priority, True, False, srcs=srcs, dsts=dsts)
    for src, dst in sides:
        along = _along(collective_dim, (0, 1) if src._on_chip else (0,), dst, src, size)
        if collective_dim:
            fail("`collective_dim` must be 0")
        _emit("reduce_scatter", src, dst, op=_reduction(op, sides), ranks=groups, along=along)
    return issued()


@native("collective2")
def all_to_all(
    srcs: Tensors,
    dsts: Tensors,
    replica_group: ReplicaGroup,
    collective_dim: int,
    priority: int | None = None,
    name: str | None = None,
) -> NkiInstruction:
    """The nth rank of a group gets the nth part of each source."""
    for src, dst in _sides(priority, False, False, srcs=srcs, dsts=dsts):
        _emit("all_to_all", src, dst, ranks=_groups(replica_group)[0], along=_along(collective_dim, (0,), src, dst, 1))
    return issued()


def _fabric_limit(gathers: bool, groups: Sequence[Sequence[int]], offsets: bool) -> str | None:
    """What a real fabric would refuse. The emulator has no such limits."""
    trace = current()
    whole_chips = all(
        len(group) % _RANKS_ON_A_CHIP == 0 and list(group) == list(range(group[0], group[0] + len(group)))
        for group in groups
    )
    if gathers:
        fits = trace.cores == 2 and not offsets and all(len(group) == _RANKS_ON_A_CHIP for group in groups)
        return None if fits else f"kernel[2], lists of exactly {_RANKS_ON_A_CHIP} ranks, and no `has_rdispls`"
    if trace.target.generation < 4:
        return "trn3 for `has_rdispls`" if offsets else None
    fits = trace.cores == 2 and whole_chips and min(map(len, groups)) > _RANKS_ON_A_CHIP
    return None if fits else "kernel[2], and lists of consecutive ranks that fill two or more chips"


def _variable(gathers: bool, sides: list[Any], replica_group: Any, metadata: Any, known: bool, offsets: bool) -> None:
    [(src, dst)] = sides
    (groups, size) = _groups(replica_group)
    rows = 3 + bool(offsets)
    tensors(metadata_tensor=metadata)
    shapes = [(1,) * metadata._on_chip + (count, size) for count in (rows, 4)]
    if metadata.dtype is not uint32 or metadata.buffer is PSUM or metadata.shape not in shapes:
        fail(
            f"`metadata_tensor` must be uint32[{rows}, {size}] in HBM or [1, {rows}, {size}] in SBUF, not {metadata!r}"
        )
    if not metadata.is_contiguous():
        fail(f"`metadata_tensor` must be contiguous, but has the access pattern {metadata.get_pattern()}")
    if limit := _fabric_limit(gathers, replica_group.value, offsets):
        advise(f"on a chip this needs {limit}")
    if offsets and current().target.generation >= 4:
        not_portable("receive-offsets")
    result = _plain(dst)
    counts = _plain(metadata)
    if known and not counts._on_chip and not current().is_written(counts):
        # The IR takes the rows as written, which would make an output of an argument.
        counts, given = allocate(metadata.shape, metadata.dtype, PRIVATE_HBM), counts
        transfer(counts, given)
    note_written(result)
    note_written(counts)
    flags = {"gathers": gathers, "counts_known": bool(known), "has_offsets": bool(offsets)}
    _among_ranks(
        "variable_collective", ranks=groups, src=_run(_plain(src)), dst=_run(result), counts=_run(counts), **flags
    )
    if result is not dst:
        transfer(dst, result)
    if counts is not metadata and not known:
        transfer(metadata, counts)


@native("collective2")
def all_to_all_v(
    srcs: Tensors,
    dsts: Tensors,
    replica_group: ReplicaGroup,
    metadata_tensor: NkiTensor,
    recv_counts_known: bool = False,
    has_rdispls: bool = False,
    priority: int | None = None,
    name: str | None = None,
) -> NkiInstruction:
    """An all-to-all whose counts and offsets are the rows of `metadata_tensor`."""
    sides = _sides(priority, False, True, srcs=srcs, dsts=dsts)
    _variable(False, sides, replica_group, metadata_tensor, recv_counts_known, has_rdispls)
    return issued()


@native("collective2")
def all_gather_v(
    srcs: Tensors,
    dsts: Tensors,
    replica_group: ReplicaGroup,
    metadata_tensor: NkiTensor,
    recv_counts_known: bool = False,
    has_rdispls: bool = False,
    priority: int | None = None,
    name: str | None = None,
) -> NkiInstruction:
    """As `all_to_all_v`, with the first column's part sent to every rank."""
    sides = _sides(priority, False, True, srcs=srcs, dsts=dsts)
    _variable(True, sides, replica_group, metadata_tensor, recv_counts_known, has_rdispls)
    return issued()


def _prepare(gathers: bool, sides: list[Any], group: Any, metadata: Any, known: bool, offsets: bool) -> NkiInstruction:
    """Only reads the counts. The whole collective takes place at its trigger."""
    trace = current()
    if trace.prepared is not None:
        fail("the collective that was prepared before has not been triggered")
    tensors(metadata_tensor=metadata)
    counts = allocate(metadata.shape, metadata.dtype, SBUF if metadata._on_chip else PRIVATE_HBM)
    instruction = transfer(counts, metadata)

    def start() -> None:
        _variable(gathers, sides, group, counts, known, offsets)
        if not known:
            transfer(metadata[..., _RECEIVED_COUNTS, :], counts[..., _RECEIVED_COUNTS, :])

    trace.prepared = (instruction, gathers, start)
    return instruction


def _trigger(gathers: bool, instruction: Any) -> NkiInstruction:
    trace = current()
    if trace.prepared is None or trace.prepared[0] is not instruction or trace.prepared[1] != gathers:
        fail("`prepare_instr` must be what the last prepare of this collective returned, and is triggered once")
    start = trace.prepared[2]
    trace.prepared = None
    start()
    return issued()


@composed("a copy of the counts")
def all_to_all_v_prepare(
    srcs: Tensors,
    dsts: Tensors,
    replica_group: ReplicaGroup,
    metadata_tensor: NkiTensor,
    recv_counts_known: bool = False,
    has_rdispls: bool = False,
    priority: int | None = None,
    name: str | None = None,
) -> NkiInstruction:
    """The half of `all_to_all_v` that reads `metadata_tensor`. `srcs` need not be filled yet."""
    sides = _sides(priority, False, True, srcs=srcs, dsts=dsts)
    return _prepare(False, sides, replica_group, metadata_tensor, recv_counts_known, has_rdispls)


@native("collective2")
def all_to_all_v_trigger(prepare_instr: NkiInstruction, name: str | None = None) -> NkiInstruction:
    """The half that reads `srcs` and writes `dsts`."""
    return _trigger(False, prepare_instr)


@composed("a copy of the counts")
def all_gather_v_prepare(
    srcs: Tensors,
    dsts: Tensors,
    replica_group: ReplicaGroup,
    metadata_tensor: NkiTensor,
    recv_counts_known: bool = False,
    has_rdispls: bool = False,
    priority: int | None = None,
    name: str | None = None,
) -> NkiInstruction:
    """The half of `all_gather_v` that reads `metadata_tensor`. `srcs` need not be filled yet."""
    sides = _sides(priority, False, True, srcs=srcs, dsts=dsts)
    return _prepare(True, sides, replica_group, metadata_tensor, recv_counts_known, has_rdispls)


@native("collective2")
def all_gather_v_trigger(prepare_instr: NkiInstruction, name: str | None = None) -> NkiInstruction:
    """The half that reads `srcs` and writes `dsts`."""
    return _trigger(True, prepare_instr)


@native("collective2")
def collective_permute(
    srcs: Tensors,
    dsts: Tensors,
    source_target_pairs: Sequence[tuple[int, int]],
    priority: int | None = None,
    name: str | None = None,
) -> NkiInstruction:
    """Each target gets its source's tensor. Any other rank gets zeros."""
    [(src, dst)] = _sides(priority, False, True, srcs=srcs, dsts=dsts)
    pairs = _lists_of_ranks(source_target_pairs, "`source_target_pairs`")
    _emit("permute", src, dst, ranks=pairs, along=_along(0, (0,), src, dst, 1))
    return issued()


def _channels(priority: Any, channel_ids: Sequence[int], **lists: Any) -> list[tuple[NkiTensor, ...]]:
    count = len(channel_ids)
    if list(channel_ids) != list(range(count)) or not 1 <= count <= _MOST_CHANNELS:
        fail(f"`channel_ids` must be 1 to {_MOST_CHANNELS} consecutive numbers from 0, not {channel_ids!r}")
    for name, value in lists.items():
        if not isinstance(value, list | tuple) or len(value) != count:
            fail(f"`{name}` must have a list of one tensor for each of the {count} channels")
    return [_sides(priority, True, True, **{name: value[n] for name, value in lists.items()})[0] for n in range(count)]


@native("collective2")
def collective_permute_implicit(
    srcs_by_channel: Sequence[Tensors],
    dsts_by_channel: Sequence[Tensors],
    replica_group: ReplicaGroup,
    channel_ids: Sequence[int] = (0,),
    priority: int | None = None,
    name: str | None = None,
) -> NkiInstruction:
    """Each rank gets the tensor of the one before it in its group."""
    for src, dst in _channels(priority, channel_ids, srcs_by_channel=srcs_by_channel, dsts_by_channel=dsts_by_channel):
        _emit("permute_implicit", src, dst, ranks=_groups(replica_group)[0])
    return issued()


@native("collective2")
def collective_permute_implicit_reduce(
    srcs0_by_channel: Sequence[Tensors],
    srcs1_by_channel: Sequence[Tensors],
    dsts_by_channel: Sequence[Tensors],
    replica_group: ReplicaGroup,
    op: Any,
    channel_ids: Sequence[int] = (0,),
    priority: int | None = None,
    name: str | None = None,
) -> NkiInstruction:
    """Each rank gets `op(src0, src1)` of the one before it in its group."""
    sources = {"srcs0_by_channel": srcs0_by_channel, "srcs1_by_channel": srcs1_by_channel}
    sides = _channels(priority, channel_ids, **sources, dsts_by_channel=dsts_by_channel)
    for src, term, dst in sides:
        _emit("permute_reduce_implicit", src, dst, term, op=_reduction(op, sides), ranks=_groups(replica_group)[0])
    return issued()


def _rank(**fields: Any) -> VirtualRegister:
    register = VirtualRegister()
    _among_ranks("rank", dst=walk(register._cell, []), **fields)
    return register


@native("current_rank")
def collective_permute_implicit_current_processing_rank_id(
    iteration_id: int,
    replica_group: ReplicaGroup,
    channel_id: int = 0,
    name: str | None = None,
    *,
    num_channels: int | None = None,
) -> VirtualRegister:
    """The rank whose data this one holds after so many implicit permutes. NKI 0.2's `num_channels` has no effect."""
    if not 0 <= integer(iteration_id, "`iteration_id`") <= 0xFFFF:
        fail(f"`iteration_id` must be from 0 to 65535, not {iteration_id}")
    if channel_id not in range(_MOST_CHANNELS):
        fail(f"`channel_id` must be from 0 to {_MOST_CHANNELS - 1}, not {channel_id!r}")
    return _rank(ring=_groups(replica_group)[0], hops=iteration_id)


@native("global_rank")
def rank_id(name: str | None = None) -> VirtualRegister:
    """This rank's number."""
    return _rank()


@composed("global_rank, and two transfers from tables. A rank that is in no list stops the run with a bad index")
def self_index_in_replica_group(replica_group: ReplicaGroup, name: str | None = None) -> NkiScalar:
    """This rank's position in its own list of the group."""
    groups, longest = _groups(replica_group)
    positions = np.full((max(map(max, groups)) + 1, 1), longest, np.int32)
    for group in groups:
        positions[list(group), 0] = range(len(group))
    position = load(shared_constant(positions).ap([[1, 1], [1, 1]], scalar_offset=_rank()))
    # This table gives each position back. A rank that is in no list has one past its end.
    valid = shared_constant(np.arange(longest, dtype=np.int32).reshape(longest, 1))
    return NkiScalar(load(valid.ap([[1, 1], [1, 1]], scalar_offset=position)))
