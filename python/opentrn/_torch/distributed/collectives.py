"""PyTorch's collectives, out of the chip's five. Each first makes sure that its whole group asks for the same thing.

Pieces of unequal sizes are padded to the largest. A collective with a root is the one without, whose result only the
root keeps.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..._errors import ProgramError
from . import graphs
from .job import Group
from .tensors import check_types, described, padded, read, write


def _counts(group: Group, pieces: Sequence[Tensor], own: Tensor) -> list[int]:
    """Of a list with a tensor for each rank, of which this rank's must be like `own`."""
    if len(pieces) != len(group.ranks):
        raise ValueError(f"a group of {len(group.ranks)} ranks needs a list of as many tensors, not of {len(pieces)}")
    check_types(own, pieces)
    counts = [piece.numel() for piece in pieces]
    if counts[group.position] != own.numel():
        raise ValueError(f"this rank's tensor has {own.numel()} elements, but its place has {counts[group.position]}")
    return counts


def _equal_count(group: Group, pieces: Sequence[Tensor], own: Tensor) -> None:
    if len(set(counts := _counts(group, pieces, own))) > 1:
        raise ValueError(f"the tensors in the list must have equal sizes, not {counts}")


def _check_whole(group: Group, whole: Tensor, part: Tensor) -> None:
    check_types(whole, [part])
    if whole.numel() != len(group.ranks) * part.numel():
        raise ValueError(
            f"among {len(group.ranks)} ranks, parts of {part.numel()} elements make a tensor of "
            f"{len(group.ranks) * part.numel()}, not of {whole.numel()}"
        )


def _root(group: Group, root: int) -> str:
    if not 0 <= root < len(group.ranks):
        raise ValueError(f"a group of {len(group.ranks)} ranks has no root {root}")
    return f"rank {group.ranks[root]}"


def _of(tensor: Tensor) -> str:
    return described(tensor.dtype, tensor.numel())


def _write_pieces(pieces: Sequence[Tensor], data: Tensor) -> None:
    for piece, row in zip(pieces, data.view(len(pieces), len(data) // len(pieces)), strict=True):
        write(piece, row)


def all_reduce(group: Group, tensor: Tensor, reduction: str) -> None:
    group.agree(f"all_reduce ({reduction}) of {_of(tensor)}")
    write(tensor, graphs.all_reduce(group, read(tensor), reduction))


def reduce(group: Group, tensor: Tensor, reduction: str, root: int) -> None:
    group.agree(f"reduce ({reduction}) of {_of(tensor)} to {_root(group, root)}")
    total = graphs.all_reduce(group, read(tensor), reduction)
    if group.position == root:
        write(tensor, total)


def broadcast(group: Group, tensor: Tensor, root: int) -> None:
    group.agree(f"broadcast of {_of(tensor)} from {_root(group, root)}")
    data = graphs.broadcast(group, read(tensor), root)
    if group.position != root:
        write(tensor, data)


def all_gather_single(group: Group, whole: Tensor, part: Tensor) -> None:
    _check_whole(group, whole, part)
    group.agree(f"all_gather of {_of(part)}")
    write(whole, graphs.all_gather(group, read(part)))


def all_gather(group: Group, pieces: Sequence[Tensor], part: Tensor) -> None:
    counts = _counts(group, pieces, part)
    group.agree(f"all_gather of {_of(part) if len(set(counts)) == 1 else described(part.dtype, counts)}")
    _write_pieces(pieces, graphs.all_gather(group, padded([read(part)], max(counts))))


def gather(group: Group, pieces: Sequence[Tensor], part: Tensor, root: int) -> None:
    if group.position == root:
        _equal_count(group, pieces, part)
    group.agree(f"gather of {_of(part)} to {_root(group, root)}")
    data = graphs.all_gather(group, read(part))
    if group.position == root:
        _write_pieces(pieces, data)


def scatter(group: Group, part: Tensor, pieces: Sequence[Tensor], root: int) -> None:
    if group.position == root:
        _equal_count(group, pieces, part)
    group.agree(f"scatter of {_of(part)} from {_root(group, root)}")
    nothing = torch.empty(0, dtype=part.dtype, device="cpu")
    sent = [*map(read, pieces)] if group.position == root else [nothing] * len(group.ranks)
    write(part, graphs.all_to_all(group, padded(sent, part.numel()))[root * part.numel() :])


def reduce_scatter_single(group: Group, part: Tensor, whole: Tensor, reduction: str) -> None:
    _check_whole(group, whole, part)
    group.agree(f"reduce_scatter ({reduction}) into {_of(part)}")
    write(part, graphs.reduce_scatter(group, read(whole), reduction))


def reduce_scatter(group: Group, part: Tensor, pieces: Sequence[Tensor], reduction: str) -> None:
    counts = _counts(group, pieces, part)
    sizes = _of(part) if len(set(counts)) == 1 else described(part.dtype, counts)
    group.agree(f"reduce_scatter ({reduction}) into {sizes}")
    write(part, graphs.reduce_scatter(group, padded([*map(read, pieces)], max(counts)), reduction))


def _exchange(group: Group, sent: Sequence[Tensor], expected: list[int]) -> list[Tensor]:
    """No rank knows the others' sizes, so they are gathered first."""
    size = len(group.ranks)
    if (len(sent), len(expected)) != (size, size):
        raise ValueError(
            f"an all_to_all of {size} ranks sends and receives {size} pieces, not {len(sent)} and {len(expected)}"
        )
    group.agree(f"all_to_all of {str(sent[0].dtype).removeprefix('torch.')}")
    own = torch.tensor([*map(len, sent), *expected], dtype=torch.int64, device="cpu")
    sends, receives = graphs.all_gather(group, own).view(size, 2, size).unbind(1)
    for source, target in (sends != receives.T).nonzero().tolist():
        raise ProgramError(
            f"the ranks disagree on an all_to_all: rank {group.ranks[source]} sends {sends[source, target]} elements "
            f"to rank {group.ranks[target]}, which expects {receives[target, source]}"
        )
    count = int(sends.max())
    if count != sends.min():
        # Sizes that depend on data then share their NEFFs.
        count = 1 << (count - 1).bit_length()
    rows = graphs.all_to_all(group, padded(sent, count)).view(size, count)
    return [row[:length] for row, length in zip(rows, expected, strict=True)]


def all_to_all(group: Group, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
    check_types(inputs[0], [*inputs, *outputs])
    received = _exchange(group, [*map(read, inputs)], [output.numel() for output in outputs])
    for output, piece in zip(outputs, received, strict=True):
        write(output, piece)


def _split(group: Group, tensor: Tensor, rows: Sequence[int]) -> list[int]:
    """The elements in each piece. No sizes mean equal ones."""
    size = len(group.ranks)
    if not tensor.ndim or (not rows and len(tensor) % size):
        raise ValueError(f"Tensor's dim 0 does not divide equally across group size: {list(tensor.shape)} among {size}")
    rows = rows or [len(tensor) // size] * size
    if sum(rows) != len(tensor) or min(rows) < 0:
        raise ValueError(f"Split sizes doesn't match total dim 0 size: {list(rows)} of {len(tensor)}")
    return [count * tensor.shape[1:].numel() for count in rows]


def all_to_all_single(
    group: Group, output: Tensor, input: Tensor, output_rows: Sequence[int], input_rows: Sequence[int]
) -> None:
    check_types(input, [output])
    sent = read(input).split(_split(group, input, input_rows))
    write(output, torch.cat(_exchange(group, sent, _split(group, output, output_rows))))
