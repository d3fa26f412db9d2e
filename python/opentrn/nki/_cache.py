"""Compiled kernels are kept in memory by what a trace can depend on."""

import contextlib
import functools
import hashlib
import logging
import sys
from collections.abc import Hashable
from enum import Enum
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

_MOST_VALUES = 100_000
_MOST_ARRAY_BYTES = 16 << 20
_LIBRARIES = {"opentrn", "numpy", "torch", "jax", "ml_dtypes", *sys.stdlib_module_names}
_HOLDERS: dict[type, tuple[str, ...]] = {
    functools.partial: ("func", "args", "keywords"),
    MethodType: ("__func__", "__self__"),
    property: ("fget",),
}


class _Same:
    """Compares an object by identity, and keeps it alive."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.value is self.value


def _names(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


def _is_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _LIBRARIES


def _reached_by(function: FunctionType) -> list[Any]:
    """The globals, attributes of modules, closure and defaults that a function can read."""
    names = sorted(_names(function.__code__))
    values = [function.__globals__[name] for name in names if name in function.__globals__]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):
            values.append(cell.cell_contents)
    for module in [value for value in values if isinstance(value, ModuleType) and not _is_library(value.__name__)]:
        values += [vars(module)[name] for name in names if name in vars(module)]
    return [*values, function.__defaults__, function.__kwdefaults__]


def fingerprint(root: Any) -> Hashable | None:
    """Equal for values that trace alike. `None` where there is too much to compare."""
    parts: list[Any] = []
    seen: dict[int, tuple[int, Any]] = {}
    waiting = [root]
    while waiting:
        value = waiting.pop()
        if len(parts) > _MOST_VALUES or (isinstance(value, np.ndarray) and value.nbytes > _MOST_ARRAY_BYTES):
            return None
        if value is None or isinstance(value, str | bytes | int | Enum | range):
            parts.append((type(value), value))
        elif isinstance(value, float | complex | np.generic | np.dtype | slice):
            parts.append((type(value), repr(value)))
        elif id(value) in seen:
            parts.append(seen[id(value)][0])
        else:
            seen[id(value)] = (len(parts), value)
            part, inside = _opened(value)
            parts.append((part, len(inside)))
            waiting += inside
    return tuple(parts)


def _opened(value: Any) -> tuple[Any, list[Any]]:
    kind = type(value)
    if isinstance(value, list | tuple | set | frozenset):
        return kind, list(value)
    if isinstance(value, dict):
        return kind, [*value, *value.values()]
    if isinstance(value, np.ndarray):
        return (value.dtype, value.shape, hashlib.sha256(value.tobytes()).digest()), []
    if isinstance(value, FunctionType) and not _is_library(value.__globals__.get("__name__")):
        return _Same(value.__code__), _reached_by(value)
    if isinstance(value, type) and not _is_library(value.__module__):
        own = [item for name, item in vars(value).items() if not name.startswith("__") or type(item) is FunctionType]
        return _Same(value), [*own, *value.__bases__]
    if kind in _HOLDERS:
        return kind, [getattr(value, name) for name in _HOLDERS[kind]]
    # A proxy may raise anything when it is asked for a name that it lacks.
    with contextlib.suppress(Exception):
        if not isinstance(value, ModuleType):
            return _Same(value), [value.__wrapped__]
    opaque = isinstance(value, type | ModuleType | FunctionType | logging.Logger) or _is_library(kind.__module__)
    is_record = kind.__name__ in ("SimpleNamespace", "Namespace", "NKIObject", "ReplicaGroup")
    if hasattr(value, "__dict__") and (not opaque or is_record):
        return _Same(kind), [kind, vars(value)]
    return _Same(value), [getattr(value, name, None) for name in getattr(kind, "__slots__", ())]
