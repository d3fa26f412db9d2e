"""Where PSUM is full, a product that is finished waits for its readers in SBUF."""

import re

from ._capacity import Life, banks_of, describe, lives, place_of, size_of
from ._target import PSUM_BANK_BYTES, PSUM_BYTES
from ._trace import PSUM, SBUF, Storage, Trace

_PRODUCT = re.compile(r"(?:matmul|transpose) .* dst=%(\d+)\.")
_FIRST_PARTITION = re.compile(r"\{(\d+)\+")


def _can_move(trace: Trace, life: Life, finished: int) -> bool:
    """Not if a loop would come back to the product, nor if an instruction would get SBUF sources that start apart."""
    if any(life.first <= opened <= finished <= closed for opened, closed in trace.loops):
        return False
    name = f"%{life.storage.id}."
    users = [line for line in trace.lines[finished + 1 : life.last + 1] if name in line]
    return all(len(set(_FIRST_PARTITION.findall(line))) == 1 for line in users)


def _move(trace: Trace, life: Life, finished: int) -> None:
    old = life.storage
    new = Storage(trace, SBUF, old.shape, old.dtype, old.name)
    new.base_partition = old.base_partition
    new.partitions = old.partitions
    new.born = old.born
    new.origin = old.origin
    for number in range(finished + 1, life.last + 1):
        trace.lines[number] = trace.lines[number].replace(f"%{old.id}.", f"%{new.id}.")
    everything = f"{old.dtype._ir}@0{{{old.base_partition}+{old.partitions}}}[{old.bytes // old.dtype.itemsize}:1]"
    # Both statements go under one number, since loops and barriers are known by theirs.
    trace.lines[finished] += f"\ncopy dst=%{new.id}.{everything} src=%{old.id}.{everything} origin={old.origin}"


def spill_psum(trace: Trace) -> tuple[str, str, int] | None:
    """Moves what it must and can. Gives a message and its place if that was anything, and enough."""
    if sum(size_of(storage) for storage in trace.storages if storage.region is PSUM) <= PSUM_BYTES:
        return None
    finished: dict[int, int] = {}
    alive: list[Life] = []
    moves = []
    first_overflow = None
    for life in lives(trace, PSUM):
        alive = [other for other in alive if other.last >= life.first] + [life]
        while _bytes_taken(alive) > PSUM_BYTES:
            if first_overflow is None:
                first_overflow = life.first, list(alive)
                finished = {int(found[1]): n for n, line in enumerate(trace.lines) if (found := _PRODUCT.match(line))}
            for other in sorted(alive, key=lambda other: -other.last):
                when = finished.get(other.storage.id, life.first)
                if other.storage.address is None and when < life.first and _can_move(trace, other, when):
                    moves.append((other, when))
                    alive.remove(other)
                    break
            else:
                return None
    if first_overflow is None:
        return None
    summary, rows = describe(trace, PSUM, first_overflow[1])
    for life, when in moves:
        _move(trace, life, when)
    return f"PSUM overflow, so products are spilled to SBUF: {summary}\n{rows}", *place_of(trace, first_overflow[0])


def _bytes_taken(tiles: list[Life]) -> int:
    """Tiles with addresses may share banks."""
    fixed = {bank for life in tiles if life.storage.address is not None for bank in banks_of(life.storage)}
    return len(fixed) * PSUM_BANK_BYTES + sum(size_of(life.storage) for life in tiles if life.storage.address is None)
