"""Writes HLO text."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod

import numpy as np

Shape = tuple[int, ...]
Number = bool | int | float
Combine = Callable[..., "Value"]


def braced(items: Sequence[object]) -> str:
    return f"{{{','.join(map(str, items))}}}"


def array_type(element: str, shape: Sequence[int]) -> str:
    return f"{element}[{','.join(map(str, shape))}]"


def is_float(element: str) -> bool:
    return element[0] in "fb"


def extreme(element: str, highest: bool) -> Number:
    if element == "pred":
        return highest
    if is_float(element):
        return np.inf if highest else -np.inf
    limits = np.iinfo(f"{'u' * (element[0] == 'u')}int{element[1:]}")
    return limits.max if highest else limits.min


class Graph:
    """One computation. Those that it calls share its `module`."""

    def __init__(self, module: list[str] | None = None) -> None:
        self.module = [] if module is None else module
        self.lines: list[str] = []
        self.parameters = 0
        # Starts the name of each instruction that follows, and ends its line.
        self.prefix = "v"
        self.metadata = ""

    def locate(self, name: str, operation: str, file: str, line: int) -> None:
        source = f" source_file={json.dumps(file, ensure_ascii=False)} source_line={line}" if file else ""
        self.prefix = name
        self.metadata = f", metadata={{op_name={json.dumps(operation)}{source}}}"

    def _line(self, kind: str, op: str, operands: Sequence[object], attributes: dict[str, object]) -> str:
        name = f"%{self.prefix}.{len(self.lines)}"
        written = "".join(f", {key}={value}" for key, value in attributes.items())
        self.lines.append(f"{name} = {kind} {op}({', '.join(map(str, operands))}){written}{self.metadata}")
        return name

    def emit(self, op: str, element: str, shape: Sequence[int], *operands: object, **attributes: object) -> Value:
        return Value(self, self._line(array_type(element, shape), op, operands, attributes), element, tuple(shape))

    def emit_tuple(
        self, op: str, parts: Sequence[tuple[str, Shape]], *operands: object, **attributes: object
    ) -> list[Value]:
        whole = self._line(f"({', '.join(array_type(*part) for part in parts)})", op, operands, attributes)
        return [self.emit("get-tuple-element", *part, whole, index=n) for n, part in enumerate(parts)]

    def parameter(self, element: str, shape: Sequence[int]) -> Value:
        self.parameters += 1
        return self.emit("parameter", element, shape, self.parameters - 1)

    def full(self, value: Number, element: str, shape: Sequence[int] = ()) -> Value:
        if element == "pred":
            text = "true" if value else "false"
        elif is_float(element):
            text = repr(float(value))
        else:
            low, high = (int(extreme(element, highest)) for highest in (False, True))
            text = str((int(value) - low) % (high - low + 1) + low)
        return self.emit("constant", element, (), text).expand(shape)

    def iota(self, shape: Sequence[int], dimension: int, element: str = "s32") -> Value:
        return self.emit("iota", element, shape, iota_dimension=dimension)

    def computation(self, combine: Combine, *elements: str) -> str:
        """Adds a function of scalars to the module, and returns its name."""
        inner = Graph(self.module)
        root = combine(*(inner.parameter(element, ()) for element in elements))
        name = f"%scalar.{len(self.module)}"
        self.module.append(f"{name} {inner._body(root.name)}")
        return name

    def _body(self, root: str) -> str:
        lines = (f"  {'ROOT ' * line.startswith(f'{root} ')}{line}\n" for line in self.lines)
        return f"{{\n{''.join(lines)}}}\n"

    def text(self, name: str, results: Sequence[Value]) -> str:
        self.prefix = "results"
        self.metadata = ""
        root = self._line(f"({', '.join(array_type(x.element, x.shape) for x in results)})", "tuple", results, {})
        return "\n".join([f"HloModule {name}\n", *self.module, f"ENTRY %main {self._body(root)}"])


def _binary(op: str, reflected: bool = False) -> Callable[[Value, Value | Number], Value]:
    return lambda x, y: x.like(y).binary(op, x) if reflected else x.binary(op, y)


def _comparison(direction: str) -> Callable[[Value, Value | Number], Value]:
    return lambda x, y: x.graph.emit("compare", "pred", x.shape, x, x.like(y), direction=direction)


@dataclass(frozen=True, eq=False)
class Value:
    """An array. The second operand of an operator is converted and broadcast to match the first."""

    graph: Graph
    name: str
    element: str
    shape: Shape

    def __str__(self) -> str:
        return self.name

    @property
    def rank(self) -> int:
        return len(self.shape)

    def like(self, other: Value | Number) -> Value:
        if isinstance(other, Value):
            return other.to(self.element).expand(self.shape)
        return self.graph.full(other, self.element, self.shape)

    def to(self, element: str) -> Value:
        return self if element == self.element else self.graph.emit("convert", element, self.shape, self)

    def widened(self) -> Value:
        """In the type that PyTorch computes in."""
        return self.to("f32") if is_float(self.element) and self.element != "f64" else self

    def unary(self, op: str) -> Value:
        return self.graph.emit(op, self.element, self.shape, self)

    def binary(self, op: str, other: Value | Number) -> Value:
        if self.element == "pred":
            op = {"add": "or", "maximum": "or", "multiply": "and", "minimum": "and"}.get(op, op)
        return self.graph.emit(op, self.element, self.shape, self, self.like(other))

    __add__ = _binary("add")
    __sub__ = _binary("subtract")
    __mul__ = _binary("multiply")
    __truediv__ = _binary("divide")
    __rsub__ = _binary("subtract", reflected=True)
    __rtruediv__ = _binary("divide", reflected=True)
    __and__ = _binary("and")
    __or__ = _binary("or")
    __xor__ = _binary("xor")
    __lt__ = _comparison("LT")
    __le__ = _comparison("LE")
    __gt__ = _comparison("GT")
    __ge__ = _comparison("GE")
    eq = _comparison("EQ")
    ne = _comparison("NE")
    maximum = _binary("maximum")
    minimum = _binary("minimum")

    def __neg__(self) -> Value:
        return self.unary("negate")

    def __invert__(self) -> Value:
        return self.unary("not")

    def where(self, condition: Value, otherwise: Value | Number) -> Value:
        operands = condition.expand(self.shape), self, self.like(otherwise)
        return self.graph.emit("select", self.element, self.shape, *operands)

    def broadcast(self, shape: Sequence[int], dimensions: Sequence[int]) -> Value:
        """`dimensions` says where each of ours goes. One of size 1 may grow."""
        if tuple(shape) == self.shape:
            return self
        kept = [(size, to) for size, to in zip(self.shape, dimensions, strict=True) if size == shape[to]]
        source = self.reshape([size for size, _ in kept])
        return self.graph.emit("broadcast", self.element, shape, source, dimensions=braced([to for _, to in kept]))

    def expand(self, shape: Sequence[int]) -> Value:
        return self.broadcast(shape, range(len(shape) - self.rank, len(shape)))

    def reshape(self, shape: Sequence[int]) -> Value:
        return self if tuple(shape) == self.shape else self.graph.emit("reshape", self.element, shape, self)

    def transpose(self, order: Sequence[int]) -> Value:
        if list(order) == sorted(order):
            return self
        shape = [self.shape[n] for n in order]
        return self.graph.emit("transpose", self.element, shape, self, dimensions=braced(order))

    def scattered_to(self, order: Sequence[int]) -> Value:
        """Undoes `transpose(order)`."""
        return self.transpose(sorted(range(self.rank), key=order.__getitem__))

    def resized(self, dimension: int, size: int) -> Shape:
        return (*self.shape[:dimension], size, *self.shape[dimension + 1 :])

    def slice(self, dimension: int, part: range) -> Value:
        if len(part) == self.shape[dimension]:
            return self
        bounds = [f"[0:{size}]" for size in self.shape]
        bounds[dimension] = f"[{part[0]}:{part[-1] + 1}:{part.step}]" if part else "[0:0]"
        return self.graph.emit("slice", self.element, self.resized(dimension, len(part)), self, slice=braced(bounds))

    def reverse(self, dimensions: Sequence[int]) -> Value:
        return self.graph.emit("reverse", self.element, self.shape, self, dimensions=braced(dimensions))

    def pad(self, edges: Sequence[tuple[int, int, int]], fill: Number = 0) -> Value:
        """Takes what goes before, after and between the elements, for the last so many dimensions."""
        edges = [(0, 0, 0)] * (self.rank - len(edges)) + list(edges)
        if not any(map(any, edges)):
            return self
        shape = [n + low + high + max(n - 1, 0) * gap for n, (low, high, gap) in zip(self.shape, edges, strict=True)]
        padding = "x".join("_".join(map(str, edge)) for edge in edges)
        return self.graph.emit("pad", self.element, shape, self, self.graph.full(fill, self.element), padding=padding)

    def reducer(self, op: str) -> tuple[Value, str]:
        """The identity of `op`, and the computation that applies it."""
        identity = {"add": 0, "multiply": 1}[op] if op[-2:] != "um" else extreme(self.element, op == "minimum")
        apply = self.graph.computation(lambda x, y: x.binary(op, y), self.element, self.element)
        return self.graph.full(identity, self.element), apply

    def reduce(self, op: str, dimensions: Sequence[int]) -> Value:
        """The dimensions stay, with size 1."""
        if not dimensions:
            return self
        shape = [n for d, n in enumerate(self.shape) if d not in dimensions]
        (start, apply) = self.reducer(op)
        result = self.graph.emit(
            "reduce", self.element, shape, self, start, dimensions=braced(sorted(dimensions)), to_apply=apply
        )
        return result.reshape([1 if d in dimensions else n for d, n in enumerate(self.shape)])

    def mean(self, dimensions: Sequence[int]) -> Value:
        return self.reduce("add", dimensions) / prod(self.shape[d] for d in dimensions)


def concatenate(parts: Sequence[Value], dimension: int) -> Value:
    first = parts[0]
    shape = first.resized(dimension, sum(part.shape[dimension] for part in parts))
    return first.graph.emit("concatenate", first.element, shape, *parts, dimensions=braced([dimension]))


def window(**fields: Sequence[int] | Sequence[tuple[int, int]]) -> str:
    def spelled(item: int | tuple[int, int]) -> str:
        return f"{item[0]}_{item[1]}" if isinstance(item, tuple) else str(item)

    return f"{{{' '.join(name + '=' + 'x'.join(map(spelled, items)) for name, items in fields.items())}}}"
