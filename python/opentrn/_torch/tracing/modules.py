"""Changing a traced module, ours or the vendor's, or any module that holds some."""

import warnings
from collections.abc import Mapping

import torch
from torch import Tensor

from ..._errors import InputError
from . import package
from .execute import loaded


def traced_in(module: torch.nn.Module) -> list[torch.nn.Module]:
    return [each for each in module.modules() if package.is_package(getattr(each, "model", None))]


def set_dynamic_batch(module: torch.nn.Module, is_on: bool) -> None:
    traced = traced_in(module)
    if is_on and not traced:
        raise InputError("dynamic batching needs a module from torch_neuronx.trace")
    if is_on:
        for each in traced:
            loaded(each.model).traced_batch()
    for each in traced:
        package.set_dynamic_batch(each.model, is_on)


def replace_weights(module: torch.nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Replaces all of them or none."""
    held: list[tuple[str, Tensor]] = []
    for each in traced_in(module):
        keys = {port.name: port.key for port in loaded(each.model).description.inputs}
        named = each.weights.named_parameters() if hasattr(each, "weights") else []
        held += [(keys.get(name, name.replace("->", ".")), weight) for name, weight in named]
    held = [(key, weight) for key, weight in held if not key.startswith(".")]
    if not held:
        warnings.warn("the module has no weights to replace: trace it with inline_weights_to_neff=False", stacklevel=3)
    for key, weight in held:
        if key not in weights:
            raise InputError(f"the new weights lack {key!r}")
        if (weights[key].dtype, weights[key].shape) != (weight.dtype, weight.shape):
            forms = [f"{x.dtype}{list(x.shape)}" for x in (weights[key], weight)]
            raise InputError(f"the new {key!r} is {forms[0]}, but the module was traced with {forms[1]}")
    for key, weight in held:
        weight.data.copy_(weights[key].detach())
