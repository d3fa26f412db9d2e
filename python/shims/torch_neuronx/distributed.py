"""Registers the back end `neuron` of `torch.distributed`. opentrn's side is loaded by the first group."""

import functools
import inspect
from typing import Any

from torch.distributed import Backend, ProcessGroup, distributed_c10d

# What `init_process_group()` means where no back end is named: a program may have tensors of either kind.
_BOTH = "cpu:gloo,neuron:neuron"


def _create(options: Any, _backend_options: Any) -> Any:
    from opentrn._torch.distributed import kernels

    return kernels.create_backend(options)


def register() -> None:
    Backend.register_backend("neuron", _create, extended_api=True, devices=["neuron"])
    create_group = distributed_c10d._new_process_group_helper

    @functools.wraps(create_group)
    def create(*arguments: Any, **named: Any) -> Any:
        given = inspect.signature(create_group).bind(*arguments, **named).arguments
        if given["backend"] == Backend.UNDEFINED:
            given["backend"] = _BOTH
        # PyTorch splits a group that is bound to a device, which only a back end in C++ can do.
        if getattr(given.get("device_id"), "type", None) == "neuron":
            given["device_id"] = None
        group, store = create_group(**given)
        # Once any back end has been registered, PyTorch gives a group of several no default.
        if isinstance(group, ProcessGroup) and "cpu:gloo" in given["backend"] and "nccl" not in given["backend"]:
            group._set_default_backend(ProcessGroup.BackendType.GLOO)
        return group, store

    distributed_c10d._new_process_group_helper = create
