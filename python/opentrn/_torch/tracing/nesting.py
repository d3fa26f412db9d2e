"""Tensors in tuples, lists and dicts, and TorchScript's words for them."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor

from ..._errors import InputError


def plain(value: Any, path: str) -> Any:
    """With only tuples, lists and dicts around its leaves. A model's own class of outputs becomes a dict."""
    if value is None or isinstance(value, Tensor | bool | int | float):
        return value
    if dataclasses.is_dataclass(value) and not isinstance(value, Mapping):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {key: plain(each, f"{path}[{key!r}]") for key, each in value.items()}
    if isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping):
        items = [plain(each, f"{path}[{position}]") for position, each in enumerate(value)]
        return items if isinstance(value, list) else tuple(items)
    raise InputError(f"{path} is a {type(value).__name__}, but a trace has only tensors, in tuples, lists and dicts")


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, tuple | list | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from leaves(each)
    else:
        yield value


def tensors(value: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(value) if isinstance(leaf, Tensor)]


def type_of(value: Any) -> str:
    if isinstance(value, tuple):
        return f"Tuple[{', '.join(map(type_of, value)) or '()'}]"
    if isinstance(value, list | dict):
        types = {type_of(each) for each in (value.values() if isinstance(value, dict) else value)} or {"Tensor"}
        item = types.pop() if len(types) == 1 else "Any"
        return f"Dict[str, {item}]" if isinstance(value, dict) else f"List[{item}]"
    return "Tensor" if isinstance(value, Tensor) else type(value).__name__
