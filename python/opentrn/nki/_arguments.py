"""The tensors among a kernel's arguments and results, in whichever framework the caller uses."""

import copy
import dataclasses
import sys
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from .._errors import InputError
from .._placeholder import is_placeholder, lacks_values
from ._dtypes import DType, as_dtype
from ._errors import fail
from ._object import NKIObject
from ._tensor import RunTimeValue

MAX_NESTING = 64


class Leaf(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: DType
    value: Any


def framework_of(value: Any) -> str | None:
    if isinstance(value, np.ndarray):
        return "numpy"
    if is_placeholder(value):
        return "placeholder"
    for module, kind in (("torch", "Tensor"), ("jax", "Array")):
        if isinstance(value, getattr(sys.modules.get(module), kind, ())):
            return module
    return None


def transformed(value: Any, is_leaf: Callable[[Any], Any], change: Callable[[Any, str], Any]) -> Any:
    """A copy of nested containers and configuration objects, with each leaf changed."""
    return _Copier(is_leaf, change).visit(value, "", 0)


def found_in(value: Any, is_leaf: Callable[[Any], Any]) -> list[Any]:
    """The leaves that `transformed` would change, in order."""
    found: list[Any] = []
    transformed(value, is_leaf, lambda leaf, _path: found.append(leaf))
    return found


class _Copier:
    """Not a closure: one that calls itself would keep a run's tensors alive until a garbage collection."""

    def __init__(self, is_leaf: Callable[[Any], Any], change: Callable[[Any, str], Any]) -> None:
        self.is_leaf = is_leaf
        self.change = change
        self.copies: dict[int, Any] = {}

    def visit(self, value: Any, path: str, depth: int) -> Any:
        if self.is_leaf(value):
            return self.change(value, path)
        if depth > MAX_NESTING:
            raise InputError(f"{path[:80]}... is nested more than {MAX_NESTING} deep")
        prefix = f"{path}." if path else ""
        if type(value) is dict:
            return {key: self.visit(item, f"{prefix}{key}", depth + 1) for key, item in value.items()}
        if type(value) in (list, tuple) or (isinstance(value, tuple) and hasattr(value, "_make")):
            items = [self.visit(item, f"{prefix}{n}", depth + 1) for n, item in enumerate(value)]
            return getattr(value, "_make", type(value))(items)
        is_record = isinstance(value, NKIObject) or (dataclasses.is_dataclass(value) and not isinstance(value, type))
        if not is_record or isinstance(value, RunTimeValue):
            return value
        if id(value) not in self.copies:
            record = self.copies[id(value)] = copy.copy(value)
            for name in getattr(value, "__dict__", None) or getattr(value, "__slots__", ()):
                object.__setattr__(record, name, self.visit(getattr(value, name), prefix + name, depth + 1))
        return self.copies[id(value)]


def leaves_of(arguments: dict[str, Any]) -> list[Leaf]:
    leaves: dict[str, Leaf] = {}

    def note(value: Any, name: str) -> None:
        if 0 in value.shape:
            fail(f"`{name}` has shape {tuple(value.shape)}, but a tensor cannot be empty")
        while name in leaves:
            name += "_"
        leaves[name] = Leaf(name, tuple(value.shape) or (1,), as_dtype(value.dtype, f"`{name}`: "), value)

    transformed(arguments, framework_of, note)
    return list(leaves.values())


def wants_gradient(values: Iterable[Any]) -> bool:
    wanted = any(framework_of(value) == "torch" and value.requires_grad for value in values)
    return wanted and sys.modules["torch"].is_grad_enabled()


def torch_bytes(tensor: Any) -> np.ndarray:
    """In C order, on the host."""
    return tensor.detach().cpu().resolve_neg().contiguous().reshape(-1).view(sys.modules["torch"].uint8).numpy()


def to_numpy(leaf: Leaf) -> np.ndarray:
    """In C order and this machine's byte order, with no copy where it is so already."""
    value = leaf.value
    if lacks_values(value):
        fail(f"`{leaf.name}` has only a shape and a type, so the kernel can be compiled and profiled, but not run")
    if framework_of(value) == "torch":
        value = torch_bytes(value)
    array = np.asarray(value)
    array = np.ascontiguousarray(array, None if array.dtype.isnative else array.dtype.newbyteorder("="))
    return array.reshape(-1).view(leaf.dtype._host).reshape(leaf.shape)


def from_numpy(array: np.ndarray, framework: str) -> Any:
    if framework == "jax":
        return sys.modules["jax"].numpy.asarray(array)
    if framework == "torch":
        torch = sys.modules["torch"]
        if array.dtype == ml_dtypes.float8_e4m3:
            # Torch has only e4m3fn, which holds every finite value of this type. An infinity becomes NaN.
            array = array.astype(np.float32).astype(ml_dtypes.float8_e4m3fn)
        dtype = getattr(torch, array.dtype.name)
        return torch.from_numpy(np.ascontiguousarray(array).view(np.uint8)).view(dtype)
    return array


def write_back(leaf: Leaf, array: np.ndarray) -> None:
    value = leaf.value
    framework = framework_of(leaf.value)
    if framework == "torch":
        value.detach().copy_(from_numpy(array, "torch").reshape(value.shape))
    else:
        value[...] = array.view(value.dtype.newbyteorder("=") if not value.dtype.isnative else value.dtype).reshape(
            value.shape
        )
