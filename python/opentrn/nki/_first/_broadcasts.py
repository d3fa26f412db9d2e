"""A row that is broadcast across partitions, as an operand of `tensor_tensor`.

The vendor's compiler multiplies the row by a column of ones, a PSUM bank at a time, and the Vector Engine reads the
products there. That costs the Vector Engine nothing, where a shuffle would take it as long as the operation itself.
"""

from typing import Any

from .. import isa as nisa
from .. import language as nl
from .._trace import current
from ._jobs import Job
from ._memory import SBUF
from ._tensor import Tensor

# A shuffle fills one quadrant in a single pass, and a short row costs less than the matmul's fixed time.
_FEWEST_ROWS = 33
_FEWEST_COLUMNS = 128
_ON_THE_VECTOR_ENGINE = frozenset(["add", "subtract", "multiply", "maximum", "minimum"])


def _is_repeated(tile: Tensor) -> bool:
    return not tile.steps[0]


def _survives_a_product(row: Tensor, name: str) -> bool:
    """The chip takes fp32 in parts, so an infinity may become NaN. A mask that is added must not."""
    return str(row.dtype) in ("bfloat16", "float16") or (str(row.dtype) == "float32" and name == "multiply")


def _ones(dtype: Any) -> Any:
    trace = current()
    ones = trace.remembered("ones", dtype)
    if ones is None:
        ones = nl.ndarray((1, nl.tile_size.pmax), dtype)
        nisa.memset(ones, 1, nisa.engine.gpsimd)
        trace.remember("ones", ones)
    return ones


def through_psum(job: Job, name: str) -> Job:
    """Takes a job whose first two sources are combined by `name`, and changes how it is written if that gains."""
    operands = job.sources[:2]
    if job.boxes is not None or len(job.shape) != 2 or name not in _ON_THE_VECTOR_ENGINE:
        return job
    rows, columns = job.shape
    if rows < _FEWEST_ROWS or columns < _FEWEST_COLUMNS or sum(map(_is_repeated, operands)) != 1:
        return job
    side = int(_is_repeated(operands[1]))
    row = operands[side].shrunk(((0, 1), (0, columns)))
    # A kernel that places its own tiles may have left no bank free.
    if not all(tile.buffer is SBUF and tile.dynamic is None and tile.memory.placement is None for tile in operands):
        return job
    if not row.is_aligned() or not _survives_a_product(row, name):
        return job

    def write(dst: Tensor) -> None:
        values = row.read()
        other = operands[1 - side].read()
        results = dst.write()
        ones = _ones(values.dtype)[:, :rows]
        for first in range(0, columns, nl.tile_size.psum_fmax):
            part = slice(first, min(first + nl.tile_size.psum_fmax, columns))
            spread = nl.ndarray((rows, part.stop - first), nl.float32, nl.psum)
            nisa.nc_matmul(spread, ones, values[:, part], accumulate=False)
            left, right = (other[:, part], spread) if side else (spread, other[:, part])
            nisa.tensor_tensor(results[:, part], left, right, getattr(nl, name))

    job.write = write
    job.reaches_psum = False
    return job
