"""Applies rules to ATen operations, for compiled graphs and for the device's alike."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx.node import map_aggregate

from .._errors import UnsupportedError
from . import attention, elementwise, fused, linalg, movement, products, reductions, spectral  # noqa: F401  They fill the table.
from .checks import Checks
from .hlo import Graph, Shape, Value
from .rules import CONDITIONS, ELEMENTS, RULES, TAKE_COMPLEX, Call
from .source import described

# Portability rules about forms of HLO that our translation chooses, and the user's program does not.
OUR_OWN_FORMS = ("rng-algorithm", "variadic-reduce", "variadic-window", "window-base-dilation")
# For each operation, the positions of the numbers that its result's type must hold.
STORED_NUMBERS = {
    **dict.fromkeys(["fill", "clamp_min", "clamp_max"], (1,)),
    **dict.fromkeys(["masked_fill", "constant_pad_nd"], (2,)),
    **dict.fromkeys(["clamp", "hardtanh"], (1, 2)),
}
# For each operation, which bound each argument after the first is.
_BOUNDS = {"clamp": ("min", "max"), "hardtanh": ("min", "max"), "clamp_min": ("min",), "clamp_max": ("max",)}
_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


def tensors_in(value: Any) -> list[torch.Tensor]:
    found: list[Any] = []
    map_aggregate(value, found.append)
    return [each for each in found if isinstance(each, torch.Tensor)]


def missing_rule(op: Any, examples: Sequence[Any], result: Any) -> str | None:
    """Names what has no rule, if this call has none. `examples` are all of its arguments, in the schema's order."""
    if op not in RULES:
        return str(op)
    for tensor in tensors_in([examples, result]):
        known = tensor.dtype in ELEMENTS and tensor.layout == torch.strided
        known = known and (op in TAKE_COMPLEX or not tensor.is_complex())
        if not known or tensor.device.type not in ("cpu", "neuron", "meta"):
            return f"{op} on a {tensor.layout} tensor of {tensor.dtype} on {tensor.device}"
    if op in CONDITIONS and not CONDITIONS[op](*examples):
        return f"this form of {op}"
    return None


def refuse_overflow(op: Any, arguments: Sequence[Any], dtype: torch.dtype) -> None:
    """In PyTorch's own words, and by its rules."""
    if op._opname in _BOUNDS and dtype in _INTEGERS and all(isinstance(each, int | None) for each in arguments[1:]):
        op(torch.empty(2, dtype=dtype, device="cpu"), *arguments[1:])
        return
    for position in STORED_NUMBERS[op._opname]:
        if isinstance(number := arguments[position], int | float | complex) and number not in (0, 1):
            torch.empty(2, dtype=dtype, device="cpu").fill_(number)


@functools.cache
def _ignores_bounds_beyond_the_type() -> bool:
    """PyTorch 2.16 does. 2.13 wraps them or refuses them."""
    return not torch.zeros(1, dtype=torch.uint8, device="cpu").clamp_min(-1).item()


def _with_bounds_in_range(op: Any, arguments: Sequence[Any], examples: Sequence[Any], dtype: torch.dtype) -> list[Any]:
    """The device gives a number as a value of 32 bits, whose example is a number."""
    limits = torch.iinfo(dtype)
    fitted = list(arguments)
    for position, side in enumerate(_BOUNDS[op._opname], 1):
        bound = arguments[position]
        if isinstance(bound, int):
            fitted[position] = max(bound, limits.min) if side == "min" else min(bound, limits.max)
        elif isinstance(examples[position], int) and limits.bits < 32:
            fitted[position] = bound.maximum(limits.min) if side == "min" else bound.minimum(limits.max)
    return fitted


class Lowering:
    """One HLO graph in the making."""

    def __init__(self, target: str) -> None:
        self.graph = Graph()
        self.target = target
        self.checks = Checks()
        # That of the random numbers. Unless it is set beforehand, the first draw makes it a parameter.
        self.state: Value | None = None

    def apply(self, op: Any, arguments: Sequence[Any], examples: Sequence[Any], result: Any) -> Any:
        """`examples` and `result` are the arguments and the result as tensors that have only types and strides."""
        wanted = result if isinstance(result, list | tuple) else [result]
        # An integer would wrap. A float becomes infinite, which compiled programs may count on.
        if op._opname in STORED_NUMBERS and not result.is_floating_point():
            refuse_overflow(op, arguments, result.dtype)
        if op._opname in _BOUNDS and result.dtype in _INTEGERS and _ignores_bounds_beyond_the_type():
            arguments = _with_bounds_in_range(op, arguments, examples, result.dtype)
        values: Any = [None] * len(wanted)
        if any(tensor.numel() for tensor in tensors_in(wanted)):
            call = Call(self.graph, self.target, examples, result, self._random_bits, self.checks)
            try:
                values = RULES[op](call, *arguments)
            except UnsupportedError as error:
                raise UnsupportedError(f"not supported: {described(*self.checks.place)}: {error}") from None
        values = [
            self._fitted(*pair) for pair in zip(values if isinstance(values, list) else [values], wanted, strict=True)
        ]
        return values if wanted is result else values[0]

    def _fitted(self, value: Value, example: torch.Tensor | None) -> Value | None:
        if example is None:
            return None
        element = ELEMENTS[example.dtype]
        shape = tuple(example.shape)
        return value.to(element).reshape(shape) if example.numel() else self.graph.full(0, element, shape)

    def _random_bits(self, shape: Shape) -> Value:
        state = self.state or self.graph.parameter("u64", [2])
        parts = [("u64", (2,)), ("u32", shape)]
        self.state, bits = self.graph.emit_tuple("rng-bit-generator", parts, state, algorithm="rng_three_fry")
        return bits
