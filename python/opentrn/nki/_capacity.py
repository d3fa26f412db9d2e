"""When tiles are alive: to place PSUM tiles beside those with addresses, and to explain an overflow."""

import re
from bisect import bisect_left, bisect_right
from collections import Counter
from typing import NamedTuple

from ._errors import NkiValidationError, error_at
from ._target import PSUM_BANK_BYTES, PSUM_BANKS, PSUM_BYTES
from ._trace import PSUM, SBUF, MemoryRegion, Storage, Trace

_MENTION = re.compile(r"%(\d+)\.")
_MOST_LISTED = 20


class Life(NamedTuple):
    first: int
    last: int
    storage: Storage


def size_of(storage: Storage) -> int:
    granule = PSUM_BANK_BYTES if storage.region is PSUM else 32
    return -(-(storage.shift + storage.bytes) // granule) * granule


def lives(trace: Trace, region: MemoryRegion) -> list[Life]:
    """From each tile's first mention to its last, and through each loop that uses a tile made before it."""
    wanted = {str(storage.id): storage for storage in trace.storages if storage.region is region}
    first: dict[str, int] = {}
    last: dict[str, int] = {}
    for number, line in enumerate(trace.lines):
        for name in _MENTION.findall(line):
            if name in wanted:
                first.setdefault(name, number)
                last[name] = number
    found = []
    for name, start in first.items():
        end = last[name]
        storage = wanted[name]
        for opened, closed in trace.loops:
            if start <= closed and opened <= end and (storage.born <= opened or end > closed):
                start = min(start, opened)
                end = max(end, closed)
        found.append(Life(start, end, storage))
    return sorted(found, key=lambda life: life.first)


def banks_of(storage: Storage) -> range:
    first = (storage.address or 0) // PSUM_BANK_BYTES
    return range(first, first + size_of(storage) // PSUM_BANK_BYTES)


def place_psum(trace: Trace) -> None:
    """The back end keeps its own PSUM tiles out of all banks that others ever use, and drops them at a loop's edge.

    So where a kernel has addresses in PSUM, or loops, every tile gets a bank here.
    """
    if not trace.loops and all(storage.address is None for storage in trace.storages if storage.region is PSUM):
        return
    tiles = lives(trace, PSUM)
    # For each bank: the lives of the tiles that the kernel put there, the next one last, and when ours end.
    fixed: list[list[Life]] = [[] for _ in range(PSUM_BANKS)]
    for life in reversed(tiles):
        for bank in banks_of(life.storage) if life.storage.address is not None else ():
            fixed[bank].append(life)
    busy_until = [-1] * PSUM_BANKS
    cursor = 0
    for life in [life for life in tiles if life.storage.address is None]:
        for waiting in fixed:
            while waiting and waiting[-1].last < life.first:
                waiting.pop()
        free = [
            busy_until[n] < life.first and not (fixed[n] and fixed[n][-1].first <= life.last) for n in range(PSUM_BANKS)
        ]
        count = len(banks_of(life.storage))
        starts = [(cursor + n) % PSUM_BANKS for n in range(PSUM_BANKS)]
        start = next((start for start in starts if free[start : start + count] == [True] * count), None)
        if start is None:
            beside = [other for other in tiles if other.first <= life.last and life.first <= other.last]
            beside = [other for other in beside if other.storage.address is not None or other is life]
            raise _overflow(trace, PSUM, life.first, beside)
        busy_until[start : start + count], cursor = [life.last] * count, start + count
        life.storage.address = start * PSUM_BANK_BYTES


def keep_across_loops(trace: Trace) -> None:
    """Gives addresses to the tiles that are alive at a loop's edge, if there is room: the rest go through HBM there."""
    if not trace.loops or any(storage.address is not None for storage in trace.storages if storage.region is SBUF):
        return
    # A loop's test follows its start.
    edges = sorted(edge for opened, closed in trace.loops for edge in (opened, opened + 1, closed))
    crossing = [life for life in lives(trace, SBUF) if bisect_left(edges, life.first) < bisect_right(edges, life.last)]
    end = trace.target.placeable_bytes
    for _, _, storage in crossing:
        end = storage.address = end - size_of(storage)
    if _fullest(trace, SBUF)[0] * 5 // 4 + 1024 > end:
        for _, _, storage in crossing:
            storage.address = None


def _fullest(trace: Trace, region: MemoryRegion) -> tuple[int, int, list[Life]]:
    """The most bytes that the compiler must place at once, when that is, and all the tiles that are alive then."""
    tiles = lives(trace, region)
    changes = Counter[int]()
    for first, last, storage in tiles:
        if storage.address is None:
            changes[first] += size_of(storage)
            changes[last + 1] -= size_of(storage)
    used = 0
    most = 0
    when = 0
    for moment in sorted(changes):
        used += changes[moment]
        most, when = max((most, when), (used, moment), key=lambda pair: pair[0])
    return most, when, [life for life in tiles if life.first <= when <= life.last]


def describe(trace: Trace, region: MemoryRegion, tiles: list[Life]) -> tuple[str, str]:
    room = PSUM_BYTES if region is PSUM else trace.target.placeable_bytes
    needed = sum(size_of(life.storage) for life in tiles)
    summary = f"{len(tiles)} live tiles take {needed} bytes in each partition, and {trace.target.name} has {room}"
    if region is PSUM:
        summary += f" (a tile takes whole banks of {PSUM_BANK_BYTES})"
    groups = Counter((-size_of(s), s.origin, s.name, s.dtype, s.shape) for _, _, s in tiles)
    rows = []
    for (size, origin, name, dtype, shape), count in sorted(groups.items())[:_MOST_LISTED]:
        _, _, file, line = trace.origins[origin - 1]
        label = f" {name!r}" if name else ""
        rows.append(f"  {count:4} x {-size:6} bytes  {dtype}{list(shape)}{label}  made at {file}:{line}")
    rows += [f"  and {len(groups) - _MOST_LISTED} more kinds"] * (len(groups) > _MOST_LISTED)
    return summary, "\n".join(rows)


def place_of(trace: Trace, statement: int) -> tuple[str, int]:
    origin = re.findall(r"origin=(\d+)", trace.lines[statement])[0]
    return trace.origins[int(origin) - 1][2:]


def _overflow(trace: Trace, region: MemoryRegion, statement: int, tiles: list[Life]) -> NkiValidationError:
    summary, rows = describe(trace, region, tiles)
    return error_at(*place_of(trace, statement), f"{region.name.upper()} overflow: {summary}\n{rows}")


def overflow(traces: list[Trace], region: MemoryRegion) -> NkiValidationError:
    (_, when, tiles), trace = max(((_fullest(trace, region), trace) for trace in traces), key=lambda pair: pair[0][0])
    if any(storage.address is not None for storage in trace.storages if storage.region is region):
        error = _overflow(trace, region, when, tiles)
        error.args = (f"{error}\nTiles with no address can use only the widest range that no tile with one ever uses.",)
        return error
    return _overflow(trace, region, when, tiles)


def spill_notice(trace: Trace) -> tuple[str, str, int] | None:
    """A message and its place, if SBUF cannot hold all the tiles that are alive at some point."""
    most, when, tiles = _fullest(trace, SBUF)
    if most <= trace.target.placeable_bytes:
        return None
    summary, rows = describe(trace, SBUF, tiles)
    return f"SBUF overflow, so tiles are spilled to HBM: {summary}\n{rows}", *place_of(trace, when)
