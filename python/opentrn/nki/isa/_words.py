"""Arithmetic in an engine's registers, on integers that lie in SBUF at the start of a quadrant."""

from .._core import QUADRANT, NkiInstruction, NkiTensor, emit, tile, transfer, walk
from .._dtypes import DType


def compute_into(dst: NkiTensor, code: str, a: NkiTensor | None, b: NkiTensor | int) -> NkiInstruction:
    """`dst = a code b`, exactly. With no `a`, it is 0."""
    if any(isinstance(source, NkiTensor) and source._is_same_view(dst) for source in (a, b)):
        # No wait can stand between the load and the store of one statement.
        return compute_into(dst, "add", computed(code, a, b, dst.dtype), 0)
    left = None if a is None else walk(a, [])
    if isinstance(b, NkiTensor):
        return emit("register_alu", op=code, a=left, b=walk(b, []), dst=walk(dst, []))
    high, low = divmod(b % 2**64, 2**32)
    return emit("register_alu", op=code, a=left, low=low, high=high, dst=walk(dst, []))


def computed(code: str, a: NkiTensor | None, b: NkiTensor | int, dtype: DType) -> NkiTensor:
    result = tile((1, 1), dtype)
    compute_into(result, code, a, b)
    return result


def constant(value: int, dtype: DType) -> NkiTensor:
    return computed("add", None, value, dtype)


def moved(dst: NkiTensor, src: NkiTensor) -> NkiInstruction:
    """Copies one integer between any places in SBUF and HBM."""
    if all(each._on_chip and not each.is_indirect() and each._first_partition % QUADRANT == 0 for each in (dst, src)):
        return compute_into(dst, "add", src, 0)
    return transfer(dst, src)
