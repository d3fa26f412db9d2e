"""A NEFF and its description as one tensor of bytes, which TorchScript can save and pass to Python.

docs/formats.md has the layout, and `crates/runtime/src/load/traced.rs` reads it too.
"""

import json
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._errors import InputError, UnsupportedError

_NAME = b"opentrn-trace "
_VERSION = b"1\n"
_HEADER = struct.Struct("<14s2sQQ")
_FLAGS_AT = len(_NAME + _VERSION)
_DYNAMIC_BATCH = 1


class Port(NamedTuple):
    name: str
    """In the NEFF, which has no empty tensors."""
    dtype: str
    """PyTorch's name. An empty one leaves it to the NEFF."""
    shape: Sequence[int]
    key: str = ""
    """Only a weight or a state has one: its name in the model's `state_dict`."""


class Description(NamedTuple):
    inputs: Sequence[Port]
    outputs: Sequence[Port]
    updates: Sequence[Sequence[int]] = ()
    """Pairs of an input and the output that replaces it after each run."""
    seed: str | None = None
    """The NEFF's input that starts its random numbers."""
    checks: Sequence[Any] = ()
    """For each element of the NEFF's last output, as `Checks` has them: the message, the operation and the line."""


def pack(neff: bytes, description: Description) -> Tensor:
    ports = {role: [port._asdict() for port in getattr(description, role)] for role in ("inputs", "outputs")}
    text = json.dumps({**description._asdict(), **ports}).encode()
    return torch.frombuffer(
        bytearray().join([_HEADER.pack(_NAME, _VERSION, 0, len(neff)), neff, text]), dtype=torch.uint8
    )


def is_package(value: Any) -> bool:
    is_bytes = isinstance(value, Tensor) and value.is_cpu and value.dtype == torch.uint8 and value.ndim == 1
    return is_bytes and len(value) >= _HEADER.size and value.numpy()[: len(_NAME)].tobytes() == _NAME


def unpack(package: Tensor) -> tuple[bytes, Description]:
    damaged = InputError("the traced module's attribute `model` is corrupted; trace or copy it again")
    if not is_package(package):
        raise damaged
    data = package.numpy()
    _, version, _, length = _HEADER.unpack_from(data)
    if version != _VERSION:
        raise UnsupportedError("a module that a later opentrn traced is not supported; trace it again")
    rest = data[_HEADER.size :]
    try:
        fields = json.loads(rest[length:].tobytes())
        ports = {role: [Port(**port) for port in fields[role]] for role in ("inputs", "outputs")}
        return rest[:length].tobytes(), Description(**{**fields, **ports})
    except (ValueError, TypeError, KeyError, RecursionError):
        raise damaged from None


def has_dynamic_batch(package: Tensor) -> bool:
    return bool(package.numpy()[_FLAGS_AT] & _DYNAMIC_BATCH)


def set_dynamic_batch(package: Tensor, is_on: bool) -> None:
    package.numpy()[_FLAGS_AT] = _DYNAMIC_BATCH * is_on
