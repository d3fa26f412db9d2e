"""NKI kernels as PyTorch operators."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch


def wrap_nki(nki_kernel: Any) -> Any:
    """Makes a kernel one that `torch.compile` can trace, which under opentrn every kernel is."""
    from opentrn import nki

    return nki_kernel if hasattr(nki_kernel, "__getitem__") else nki.jit(nki_kernel)


def nki_op(name: str, fn: Callable[..., Any] | None = None, mutates_args: str | Iterable[str] = ()) -> Any:
    """`torch.library.custom_op` for a function that calls kernels. `torch.compile` puts them into its graph."""
    if fn is None:
        return functools.partial(nki_op, name, mutates_args=mutates_args)
    from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode

    def inline(mode: Any, _op: Any, types: Any, arguments: Any, named: Any) -> Any:
        # A subclass, such as DTensor, first takes itself apart.
        if not set(types) <= {torch.Tensor, torch._subclasses.FakeTensor, FunctionalTensor}:
            return NotImplemented
        with mode:
            return fn(*arguments, **named)

    operator = torch.library.custom_op(name, fn, mutates_args=mutates_args)
    operator.register_fake(fn)
    operator.register_torch_dispatch(FunctionalTensorMode, inline)
    return operator
