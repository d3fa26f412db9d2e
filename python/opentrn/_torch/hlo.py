"""The HLO builder of `crates/hlo`, with the conveniences that PyTorch's rules share."""

from collections.abc import Callable, Sequence

import numpy as np

from .._native import Graph as Graph
from .._native import Value as Value

Shape = tuple[int, ...]
Number = bool | int | float
Combine = Callable[..., Value]


def is_float(element: str) -> bool:
    return element[0] in "fb"


def extreme(element: str, highest: bool) -> Number:
    if element == "pred":
        return highest
    if is_float(element):
        return np.inf if highest else -np.inf
    limits = np.iinfo(f"{'u' * (element[0] == 'u')}int{element[1:]}")
    return limits.max if highest else limits.min


def concatenate(parts: Sequence[Value], dimension: int) -> Value:
    return parts[0].graph.emit("concatenate", parts[0].element, None, *parts, dimensions=[dimension])
