"""NKI kernels that are called on the device's tensors, outside a compiled graph."""

from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch._subclasses.functional_tensor import FunctionalTensor

from ...nki._arguments import found_in, transformed, wants_gradient
from . import pending
from .transfer import host_view, is_on_device, upload


def _is_tensor(value: Any) -> bool:
    return isinstance(value, Tensor)


def call(kernel: Any, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
    """Gives `NotImplemented` if all the tensors are the CPU's own."""
    tensors = found_in((arguments, named), _is_tensor)
    if any(isinstance(tensor, FunctionalTensor) or is_fake(tensor) for tensor in tensors):
        # PyTorch is tracing the body of an `nki_op`.
        from ..kernel import traced

        return traced(kernel._serial, kernel._grid, arguments, named)
    if not any(map(is_on_device, tensors)):
        return NotImplemented
    originals: dict[int, Tensor] = {}

    def on_host(tensor: Tensor, _path: str) -> Tensor:
        view = host_view(tensor) if is_on_device(tensor) else tensor.detach()
        originals[id(view)] = tensor
        return view

    # The kernel reads and updates the device's memory in place.
    with pending.lock:
        # It reads its arguments in C order. If the host put them in order, that would take no modelled time.
        packed = {id(x): x.detach().contiguous() for x in tensors if is_on_device(x) and not x.is_contiguous()}
        pending.flush()
        views, named_views = transformed((arguments, named), _is_tensor, on_host)
        compiled = kernel.compile(*views, **named_views)
        given = {leaf.name: originals[id(leaf.value)] for leaf in compiled._leaves if id(leaf.value) in originals}
        for position, leaf in enumerate(compiled._leaves):
            if id(given.get(leaf.name)) in packed and leaf.name not in compiled._program.updates:
                compiled._leaves[position] = leaf._replace(value=host_view(packed[id(given[leaf.name])]))
        # Results are copied, since two of them may share bytes, which two storages must not.
        results = transformed(compiled.run(), _is_tensor, lambda result, _path: upload(result))
    for name in given.keys() & compiled._program.updates.keys():
        torch.autograd.graph.increment_version(given[name])
    if not wants_gradient(tensors):
        return results
    from ...nki._gradient import guarded

    return guarded(compiled._program, given, results)
