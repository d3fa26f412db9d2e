"""What each cell of a PSUM tile holds, from which follows how a matmul into it is issued.

The chip keeps a bit for each cell. A matmul adds to a cell whose bit is set and overwrites the others, and one that
begins a group first clears the bits of its whole bank.
"""

from collections import defaultdict
from functools import lru_cache

from ._errors import fail
from ._layout import Shape, merged, reach
from ._target import PSUM_BANK_BYTES, PSUM_BANKS, PSUM_BYTES
from ._tensor import NkiTensor
from ._trace import advise

Cells = dict[int, int]
"""For a mask of partitions, a mask of the bank's bytes."""


class _Bank:
    def __init__(self) -> None:
        self.begun_rows = 0
        # Sums that a matmul will add to, and sums whose bits were cleared by a later group.
        self.open: Cells = {}
        self.closed: Cells = {}
        # What other instructions wrote.
        self.values: Cells = {}
        self.zeroed_at_depth: int | None = None


def _meets(cells: Cells, rows: int, mask: int) -> bool:
    return bool(cells) and any(other_rows & rows and other & mask for other_rows, other in cells.items())


def _remove(cells: Cells, rows: int, mask: int) -> Cells:
    removed: Cells = {}
    for other_rows, other in list(cells.items()):
        if other_rows & rows and other & mask:
            cells[other_rows] &= ~mask
            removed[other_rows & rows] = removed.get(other_rows & rows, 0) | other & mask
            if outside := other_rows & ~rows:
                cells[outside] = cells.get(outside, 0) | other & mask
    return removed


@lru_cache(maxsize=4096)
def _bytes_by_bank(start: int, size: int, shape: Shape, steps: Shape) -> list[tuple[int, int]]:
    loops = merged(zip(shape[1:], steps[1:], strict=True))
    run = loops.pop()[0] if loops and loops[-1][1] == 1 else 1
    if start + reach(loops)[0] * size < 0 or start + (reach(loops)[1] + run) * size > PSUM_BYTES:
        fail("the pattern reaches outside PSUM")
    mask = (1 << size * run) - 1 << start
    for count, step in loops:
        first = mask
        distance = step * size
        for n in range(1, count if step else 1):
            mask |= first << n * distance if step > 0 else first >> -n * distance
    parts = ((bank, mask >> bank * PSUM_BANK_BYTES & (1 << PSUM_BANK_BYTES) - 1) for bank in range(PSUM_BANKS))
    return [(bank, part) for bank, part in parts if part]


def touched(tensor: NkiTensor) -> list[tuple[_Bank, int, int]]:
    """Each bank of a view, with its partitions and bytes."""
    storage = tensor._storage
    size = tensor.dtype.itemsize
    rows = (1 << tensor.shape[0]) - 1 << tensor._partition
    if storage.banks is None:
        storage.banks = defaultdict(_Bank)
    parts = _bytes_by_bank(storage.shift + tensor._start * size, size, tensor.shape, tensor._steps)
    return [(storage.banks[bank], rows, part) for bank, part in parts]


def overwritten(tensor: NkiTensor) -> None:
    for bank, rows, mask in touched(tensor):
        _remove(bank.closed, rows, mask)
        bank.values[rows] = bank.values.get(rows, 0) | mask


def zeroed(tensor: NkiTensor) -> None:
    """Adding to zeros and overwriting them are the same, so these cells are right whatever their bits are."""
    for bank, rows, mask in touched(tensor):
        _remove(bank.values, rows, mask)
        _remove(bank.open, rows, mask)
        bank.zeroed_at_depth = len(tensor._storage.trace.open_loops)


def begin_group(bank: _Bank, rows: int, mask: int) -> None:
    for other_rows, other in _remove(bank.open, rows, -1).items():
        bank.closed[other_rows] = bank.closed.get(other_rows, 0) | other
    _remove(bank.closed, rows, mask)
    _remove(bank.values, rows, mask)
    bank.begun_rows |= rows


def plan_product(dst: NkiTensor, accumulate: bool | None) -> str:
    """`begin` a group, `add` to the open one, or `restore`: begin one, and then add what `dst` held."""
    ((bank, rows, mask),) = touched(dst)
    trace = dst._storage.trace
    on_values = _meets(bank.values, rows, mask)
    unbegun = rows & ~bank.begun_rows
    if accumulate and on_values and trace.target.generation < 4:
        fail(f"on {trace.target.name} a matmul cannot accumulate on values that another instruction wrote")
    if accumulate and unbegun and bank.zeroed_at_depth is not None and trace.target.generation < 4:
        advise(f"on {trace.target.name} adding to PSUM that memset cleared is undefined; begin with accumulate=False")
    if accumulate is not None and not accumulate:
        plan = "begin"
    elif on_values:
        plan = "restore" if accumulate else "begin"
    elif _meets(bank.closed, rows, mask) or (unbegun and _meets(bank.open, rows, mask)):
        plan = "restore"
    elif unbegun and bank.zeroed_at_depth is None and accumulate:
        fail("`accumulate=True` adds to PSUM that nothing has written; pass accumulate=False to the first matmul")
    else:
        zeroed_outside_loop = bank.zeroed_at_depth is not None and bank.zeroed_at_depth < len(trace.open_loops)
        plan = "begin" if unbegun and not zeroed_outside_loop else "add"
    if plan != "add":
        begin_group(bank, rows, mask)
    if plan != "restore":
        bank.open[rows] = bank.open.get(rows, 0) | mask
    return plan


def restored(dst: NkiTensor) -> None:
    for bank, rows, mask in touched(dst):
        _remove(bank.values, rows, mask)
        bank.closed[rows] = bank.closed.get(rows, 0) | mask
