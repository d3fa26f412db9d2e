"""Element-wise arithmetic."""

from typing import Any

from .. import _core
from .._core import NkiInstruction, NkiTensor, elementwise, not_both_in_psum, tensors, three_operands, tile
from .._status import native
from ._common import ARITHMETIC, BITWISE, command_name, operator
from ._dynamic import DynamicView, in_rounds
from ._reduce import accumulate
from .constants import engine as engines
from .constants import reduce_cmd as commands

_BINARY = {**ARITHMETIC, **BITWISE, "power": "pow"}
_UNARY = {name: name for name in ("abs", "square", "relu", "rsqrt", "reciprocal")}
_STEPS = {**_BINARY, **_UNARY, "bypass": "bypass"}


@native("`tensor_tensor`, `tensor_tensor_bits`")
def tensor_tensor(
    dst: NkiTensor, data1: NkiTensor, data2: NkiTensor, op: Any, engine: Any = engines.unknown, name: str | None = None
) -> NkiInstruction:
    """`dst = data1 op data2`. On 32-bit integers in SBUF it is exact; otherwise it computes in fp32."""
    if type(dst) is DynamicView or type(data1) is DynamicView or type(data2) is DynamicView:
        return in_rounds(lambda *views: tensor_tensor(*views, op=op, engine=engine), dst, data1, data2)
    return _core.tensor_tensor(dst, data1, data2, op, _BINARY, engine)


@native("`tensor_scalar`, `tensor_scalar_bits`; `activate` on the Scalar Engine")
def tensor_scalar(
    dst: NkiTensor,
    data: NkiTensor,
    op0: Any,
    operand0: Any,
    reverse0: bool = False,
    op1: Any = None,
    operand1: Any = None,
    reverse1: bool = False,
    engine: Any = engines.unknown,
    name: str | None = None,
) -> NkiInstruction:
    """`dst = (data op0 operand0) op1 operand1`, in fp32. Each operand is a number, or one for each partition."""
    if type(dst) is DynamicView or type(data) is DynamicView:
        steps = (op0, operand0, reverse0, op1, operand1, reverse1)
        return in_rounds(lambda to, values: tensor_scalar(to, values, *steps, engine), dst, data)
    return _core.tensor_scalar(dst, data, op0, operand0, reverse0, op1, operand1, reverse1, _STEPS, engine)


@native("`scalar_tensor_tensor`; with a sum, `tensor_scalar_reduce` after it")
def scalar_tensor_tensor(
    dst: NkiTensor,
    data: NkiTensor,
    op0: Any,
    operand0: Any,
    op1: Any,
    operand1: NkiTensor,
    reverse0: bool = False,
    reverse1: bool = False,
    reduce_cmd: Any = commands.reset_reduce,
    reduce_op: Any = None,
    reduce_res: NkiTensor | None = None,
    name: str | None = None,
) -> NkiInstruction:
    """`dst = (data op0 operand0) op1 operand1`, where only `operand1` is a whole tile, and optionally its sum."""
    if reduce_op is None and reduce_res is None and reduce_cmd is commands.reset_reduce:
        return _core.scalar_tensor_tensor(dst, data, op0, operand0, op1, operand1, reverse0, reverse1, ARITHMETIC)
    if reduce_op is not None:
        operator("reduce_op", reduce_op, {"add": "add"})
    command = command_name(reduce_cmd, "reduce reset_reduce")
    tensors(dst=dst)
    values = tile(dst.shape, None, dst._first_partition)
    _core.scalar_tensor_tensor(values, data, op0, operand0, op1, operand1, reverse0, reverse1, ARITHMETIC)
    return accumulate(dst, values, ("multiply", 1.0, False), "add", command, None, reduce_res)


@native("`scan`")
def tensor_tensor_scan(
    dst: NkiTensor,
    data0: NkiTensor,
    data1: NkiTensor,
    initial: Any,
    op0: Any,
    op1: Any,
    reverse0: bool = False,
    reverse1: bool = False,
    name: str | None = None,
) -> NkiInstruction:
    """`dst[n] = (data0[n] op0 dst[n - 1]) op1 data1[n]`, starting from `initial`."""
    elementwise(dst=dst, data0=data0, data1=data1)
    not_both_in_psum(data0=data0, data1=data1)
    first = (operator("op0", op0, ARITHMETIC), initial, reverse0)
    second = (operator("op1", op1, ARITHMETIC), None, reverse1)
    return three_operands(dst, data0, first, data1, second, is_scan=True)


@native("`reciprocal`")
def reciprocal(dst: NkiTensor, data: NkiTensor, name: str | None = None) -> NkiInstruction:
    """`dst = 1 / data`."""
    return _core.reciprocal(dst, data)
