"""Proves that tracing a function again would give the same result, where that is simple to see.

It walks all that the function can reach. Only what is known to be plain data or pure code passes: anything else, such
as `os.environ`, `open`, a generator of random numbers or an unknown extension type, means that there is no proof, and
the function is traced on every call. So a gap here costs time, and cannot give stale code.
"""

import builtins
import dis
import enum
import functools
import hashlib
from collections.abc import Hashable, Iterator
from dataclasses import is_dataclass
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from ._core import NkiTensor
from ._dtypes import DType

# Past these, the proof would take longer than most traces.
_MOST_VALUES = 20_000
_MOST_ARRAY_BYTES = 1 << 20
_HEAP_TYPE = 1 << 9
_ATOMS = (type(None), type(...), bool, int, str, bytes, DType)
_BUILTINS = (
    "abs all any bool dict divmod enumerate filter float frozenset hasattr hash int isinstance len list map max min "
    "object pow range reversed round set slice sorted str sum super tuple type zip NotImplemented AssertionError "
    "AttributeError IndexError KeyError NotImplementedError RuntimeError TypeError ValueError"
)
_NUMPY = "arange array asarray dtype eye finfo full iinfo ones prod zeros"
_PURE = {id(vars(module)[name]) for module, names in ((builtins, _BUILTINS), (np, _NUMPY)) for name in names.split()}
# With other names of this form, code can reach what the walk does not see.
_PLAIN_DUNDERS = {"__init__", "__post_init__", "__name__", "__setattr__", "__class__"}
_KERNEL_STATE = {"_target", "_executables", "_traced", "_serial", "__annotations__", "__type_params__"}
_WRAPPERS: dict[type, tuple[str, ...]] = {
    slice: ("start", "stop", "step"),
    range: ("start", "stop", "step"),
    functools.partial: ("func", "args", "keywords"),
    MethodType: ("__func__", "__self__"),
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    SimpleNamespace: ("__dict__",),
}


class _Opaque(Exception):
    """There is no proof."""


class _Same:
    """Compares an object by identity, and keeps it alive."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.value is self.value


@functools.lru_cache(maxsize=4096)
def _paths(code: CodeType) -> frozenset[tuple[str, ...]]:
    """Each global or closure variable that code loads, with the attributes that it then takes: `a.b.c`."""
    paths: list[list[str]] = []
    is_open = False
    for instruction in dis.get_instructions(code):
        operation = instruction.opname
        name = instruction.argval
        if operation in ("IMPORT_NAME", "STORE_GLOBAL", "LOAD_BUILD_CLASS"):
            raise _Opaque
        if operation in ("LOAD_ATTR", "LOAD_METHOD"):
            if name.startswith("__") and name not in _PLAIN_DUNDERS:
                raise _Opaque
            if is_open:
                paths[-1].append(name)
        elif operation != "EXTENDED_ARG":
            is_open = operation in ("LOAD_GLOBAL", "LOAD_DEREF")
            paths += [[operation, name]] * is_open
    inner = (_paths(each) for each in code.co_consts if isinstance(each, CodeType))
    return frozenset(map(tuple, paths)).union(*inner)


def _reached_by(function: FunctionType) -> Iterator[Any]:
    """A module is followed to the attribute that is taken. One that is used in another way stays, and is opaque."""
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    for operation, name, *attributes in _paths(function.__code__):
        try:
            if operation == "LOAD_GLOBAL":
                value = function.__globals__[name] if name in function.__globals__ else vars(builtins)[name]
            else:
                value = cells[name].cell_contents if name in cells else None
            while isinstance(value, ModuleType) and attributes:
                value = vars(value)[attributes.pop(0)]
        except (KeyError, ValueError):
            raise _Opaque from None
        yield value
    yield from (function.__defaults__, function.__kwdefaults__, vars(function))


def _is_pure(value: Any) -> bool:
    """Whether it is a function or a class of a library whose results follow from its arguments."""
    if id(value) in _PURE or (isinstance(value, type) and issubclass(value, np.generic)):
        return True
    # `np.frompyfunc` makes a ufunc of any function.
    if isinstance(value, np.ufunc):
        return vars(np).get(value.__name__) is value
    if not isinstance(value, type | FunctionType | type(len)):
        return False
    # `shared_constant` can read a file. A function's `__module__` may be that of another, which it wraps.
    module = value.__globals__.get("__name__") if isinstance(value, FunctionType) else value.__module__
    is_ours = str(module).startswith("opentrn.nki.") and value.__name__ != "shared_constant"
    return (is_ours and not hasattr(value, "_lenient")) or module == "math"


def _members(kind: type) -> dict[str, Any]:
    """Python's own entries are left out, but not special methods. The `__repr__` of a data class only reads it."""
    return {
        name: each
        for name, each in vars(kind).items()
        if not name.startswith("__") or (callable(each) and (name, is_dataclass(kind)) != ("__repr__", True))
    }


def _is_enum_machinery(name: str, member: Any) -> bool:
    """Whether `enum` put it in a class. Its own `_names_` are reserved, but a user may define `_missing_`."""
    function = getattr(member, "__func__", member)
    if isinstance(function, FunctionType):
        return function.__globals__ is vars(enum)
    return name.startswith("_") and name.endswith("_")


def _opened(value: Any) -> tuple[Any, list[Any]]:
    """What a value is, and what it holds."""
    kind = type(value)
    if _is_pure(value):
        return _Same(value), []
    if isinstance(value, NkiTensor):
        return _Same(value), [vars(value)]
    if kind in (list, tuple, set, frozenset):
        return kind, list(value)
    if kind is dict:
        return kind, [*value, *value.values()]
    if kind is np.ndarray and not value.dtype.hasobject and value.nbytes <= _MOST_ARRAY_BYTES:
        return (value.dtype, value.shape, hashlib.sha256(value.tobytes()).digest()), []
    if kind in _WRAPPERS:
        return kind, [getattr(value, name) for name in _WRAPPERS[kind]]
    # Inside a trace, a kernel is its function and the attributes that its user gave it.
    if _is_pure(kind) and hasattr(value, "func"):
        return kind, [{name: each for name, each in vars(value).items() if name not in _KERNEL_STATE}]
    if kind is FunctionType:
        return _Same(value.__code__), [value.__wrapped__] if hasattr(value, "_lenient") else list(_reached_by(value))
    if kind is type:
        return _Same(value), [*value.__bases__, _members(value)]
    if kind is enum.EnumType:
        own = {name: each for name, each in _members(value).items() if not _is_enum_machinery(name, each)}
        return _Same(value), [*(base for base in value.__bases__ if base.__module__ != "enum"), own, list(value)]
    if isinstance(value, enum.Enum):
        return _Same(value), [kind, {name: each for name, each in vars(value).items() if not name.startswith("__")}]
    # An instance of a class that is written in Python throughout is no more than its attributes.
    if hasattr(value, "__dict__") and all(base.__flags__ & _HEAP_TYPE for base in kind.__mro__[:-1]):
        return _Same(kind), [kind, vars(value)]
    raise _Opaque


def fingerprint(root: Any) -> Hashable | None:
    """Equal only for values that trace alike. `None` if that cannot be shown."""
    parts: list[Any] = []
    seen: dict[int, tuple[int, Any]] = {}
    waiting = [root]
    while waiting:
        value = waiting.pop()
        if len(parts) > _MOST_VALUES:
            return None
        if type(value) in _ATOMS:
            parts.append((type(value), value))
        elif type(value) in (float, complex):
            parts.append((type(value), repr(value)))
        elif isinstance(value, np.number | np.bool_ | np.dtype):
            parts.append((type(value), value if isinstance(value, np.dtype) else value.tobytes()))
        elif id(value) in seen:
            parts.append(seen[id(value)][0])
        else:
            seen[id(value)] = (len(parts), value)
            try:
                part, inside = _opened(value)
            except _Opaque:
                return None
            parts.append((part, len(inside)))
            waiting += inside
    return tuple(parts)
