"""Custom operators in a kernel. This module is opentrn's own, and no part of the vendor's NKI."""

from collections.abc import Sequence
from typing import Any

from ..operators import Operator
from ._core import NkiTensor, as_one_run, emit_verified, note_written, tensors, transfer, walk
from ._errors import fail
from ._trace import PRIVATE_HBM, PSUM

__all__ = ["call"]


def call(operator: Operator, dst: NkiTensor | Sequence[NkiTensor], src: NkiTensor | Sequence[NkiTensor] = ()) -> None:
    """Runs an operator from `opentrn.operators` on tensors in SBUF or HBM. What it does not write stays as it was."""
    if not isinstance(operator, Operator):
        fail(f"`operator` must come from opentrn.operators.build or load, not be {operator!r}")
    sides_given: tuple[Any, Any] = dst, src
    outputs, inputs = ([*each] if isinstance(each, list | tuple) else [each] for each in sides_given)
    passed = []
    for tensor in [*outputs, *inputs]:
        tensors(operand=tensor)
        if tensor.buffer is PSUM:
            fail("a tensor is in PSUM, which GpSimd cannot reach; go through SBUF with nisa.tensor_copy")
        passed.append(as_one_run(tensor, PRIVATE_HBM))
    for tensor in passed[: len(outputs)]:
        note_written(tensor)
    name, _, library = operator.backend_config.partition("=")
    described = [f"{tensor.dtype._ir}.{'x'.join(map(str, tensor.shape))}" for tensor in passed]
    views = [walk(tensor, [(tensor._elements if tensor._on_chip else tensor.size, 1)]) for tensor in passed]
    code = ":".join([name, *described, library])
    emit_verified("operator", code=code, outputs=views[: len(outputs)], inputs=views[len(outputs) :])
    for tensor, result in zip(outputs, passed, strict=False):
        if result is not tensor:
            transfer(tensor, result)
