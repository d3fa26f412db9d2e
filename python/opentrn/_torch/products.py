"""Rules for matrix products, convolutions and pooling."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

from .elementwise import scaled
from .hlo import Number, Shape, Value, concatenate, extreme, is_float
from .rules import Call, rule


def _sum_type(x: Value) -> str:
    return "f32" if x.element != "f64" and is_float(x.element) else x.element


def _check_types(x: Value, y: Value) -> None:
    if x.element != y.element:
        raise RuntimeError(f"expected both operands to have the same dtype, but got: {x.element} != {y.element}")


@rule("mm.default,dtype bmm.default,dtype")
def _product(_call: Call, x: Value, y: Value, *_: Any) -> Value:
    _check_types(x, y)
    batch = range(x.rank - 2)
    return x.graph.emit(
        "dot",
        _sum_type(x),
        (*x.shape[:-1], y.shape[-1]),
        x,
        y,
        lhs_batch_dims=batch,
        rhs_batch_dims=batch,
        lhs_contracting_dims=[x.rank - 1],
        rhs_contracting_dims=[x.rank - 2],
    )


@rule("addmm.default,dtype baddbmm.default,dtype")
def _product_and_sum(call: Call, term: Value, x: Value, y: Value, *settings: Any) -> Value:
    beta, alpha = settings[-2:]
    product = scaled(_product(call, x, y), alpha)
    return product + scaled(term.widened(), beta) if beta else product


def _each(values: Sequence[int], count: int) -> list[int]:
    return list(values) * (count // len(values))


@dataclass
class _Convolution:
    """Its three forms: the output, and the gradients of the input and of the kernel."""

    strides: list[int]
    padding: list[int]
    dilation: list[int]
    groups: int

    @classmethod
    def of(cls, x: Value, lists: Sequence[Sequence[int]], groups: int) -> "_Convolution":
        strides, padding, dilation = (_each(values, x.rank - 2) for values in lists)
        return cls(strides, padding, dilation, groups)

    def _emit(self, x: Value, kernel: Value, shape: Shape, labels: str, groups: str, **fields: Any) -> Value:
        attributes = {"dim_labels": labels.replace("*", "012"[: x.rank - 2]), groups: self.groups}
        span = dict(size=kernel.shape[2:], **fields)
        return x.graph.emit("convolution", _sum_type(x), shape, x, kernel, window=span, **attributes)

    def _slack(self, inputs: Shape, taps: Shape, outputs: Shape) -> list[int]:
        """How far the last window reaches past the input, along each dimension."""
        rows = zip(inputs[2:], taps[2:], outputs[2:], self.strides, self.padding, self.dilation, strict=True)
        return [(out - 1) * stride + (k - 1) * gap + 1 - low - size for size, k, out, stride, low, gap in rows]

    def output(self, x: Value, kernel: Value, shape: Shape) -> Value:
        # The output padding of a transposed convolution can leave room for a window that its input does not have.
        rows = zip(self.padding, self._slack(x.shape, kernel.shape, shape), self.strides, strict=True)
        pad = [(low, min(low, slack + stride - 1)) for low, slack, stride in rows]
        fields = {"stride": self.strides, "pad": pad, "rhs_dilate": self.dilation}
        return self._emit(x, kernel, shape, "bf*_oi*->bf*", "feature_group_count", **fields)

    def input(self, gradient: Value, kernel: Value, shape: Shape) -> Value:
        outputs, inputs, *taps = kernel.shape
        turned = kernel.reshape((self.groups, outputs // self.groups, inputs, *taps))
        turned = turned.transpose([0, 2, 1, *range(3, turned.rank)]).reshape((shape[1], outputs // self.groups, *taps))
        rows = zip(taps, self.dilation, self.padding, self._slack(shape, kernel.shape, gradient.shape), strict=True)
        pad = [((k - 1) * gap - low, (k - 1) * gap - high) for k, gap, low, high in rows]
        fields = {"pad": pad, "lhs_dilate": self.strides, "rhs_dilate": self.dilation}
        turned = turned.reverse(range(2, turned.rank))
        return self._emit(gradient, turned, shape, "bf*_oi*->bf*", "feature_group_count", **fields)

    def kernel(self, x: Value, gradient: Value, shape: Shape) -> Value:
        pad = list(zip(self.padding, self._slack(x.shape, shape, gradient.shape), strict=True))
        fields = {"stride": self.dilation, "pad": pad, "rhs_dilate": self.strides}
        return self._emit(x, gradient, shape, "fb*_io*->fb*", "batch_group_count", **fields)


@rule("convolution")
def _convolve(call: Call, x: Value, kernel: Value, bias: Value | None, *settings: Any) -> Value:
    *lists, transposed, _, groups = settings
    _check_types(x, kernel)
    forms = _Convolution.of(x, lists, groups)
    y = (forms.input if transposed else forms.output)(x, kernel, call.shape)
    return y + bias.broadcast(y.shape, [1]) if bias else y


@rule("convolution_backward")
def _convolve_back(_call: Call, gradient: Value, x: Value, kernel: Value, _bias: Any, *settings: Any) -> list[Value]:
    *lists, transposed, _, groups, _ = settings
    forms = _Convolution.of(x, lists, groups)
    return [
        (forms.output if transposed else forms.input)(gradient, kernel, x.shape),
        forms.kernel(*((gradient, x) if transposed else (x, gradient)), kernel.shape),
        gradient.widened().reduce("add", [0, *range(2, x.rank)]),
    ]


class _Pool:
    """Windows over the last `count` dimensions, which take `inputs` to `outputs`."""

    def __init__(self, count: int, inputs: Shape, outputs: Shape, *lists: Sequence[int]) -> None:
        taps, strides, padding, dilation = lists
        self.count = count
        self.inputs = inputs
        self.outputs = outputs
        ones = [1] * (len(inputs) - count)
        self.taps, self.strides, self.dilation = (
            ones + _each(each, count) for each in (taps, strides or taps, dilation)
        )
        lows = [0] * len(ones) + _each(padding, count)
        rows = zip(inputs, outputs, self.taps, self.strides, lows, self.dilation, strict=True)
        self.pad = [(low, (out - 1) * step + (k - 1) * gap + 1 - low - size) for size, out, k, step, low, gap in rows]

    def reduce(self, x: Value, op: str) -> Value:
        start, apply = x.reducer(op)
        span = dict(size=self.taps, stride=self.strides, pad=self.pad, rhs_dilate=self.dilation)
        return x.graph.emit("reduce-window", x.element, self.outputs, x, start, window=span, to_apply=apply)

    def spread(self, y: Value) -> Value:
        """The gradient of a sum."""
        rows = zip(self.taps, self.strides, self.pad, strict=True)
        y = y.pad([(k - 1 - low, k - 1 - high, step - 1) for k, step, (low, high) in rows])
        (start, apply) = y.reducer("add")
        span = dict(size=self.taps)
        return y.graph.emit("reduce-window", y.element, self.inputs, y, start, window=span, to_apply=apply)

    def divisor(self, y: Value, counts_padding: bool) -> Value:
        """How many elements each window has."""
        result = y.graph.full(1, "f32", self.outputs)
        for n in range(-self.count, 0):
            low = self.pad[n][0]
            size = self.inputs[n]
            start = y.graph.iota([self.outputs[n]], 0, "f32") * self.strides[n] - low
            margin = low if counts_padding else 0
            length = (start + self.taps[n]).minimum(size + margin) - start.maximum(-margin)
            result = result * length.broadcast(self.outputs, [y.rank + n])
        return result

    def taps_of(self) -> list[list[tuple[int, int, int]]]:
        """For each tap, in order, the edges that pad an output to the places in the input that the tap reads."""
        edges: list[list[tuple[int, int, int]]] = [[]]
        for k, step, gap, (low, high) in zip(self.taps, self.strides, self.dilation, self.pad, strict=True):
            edges = [[*edge, (n * gap - low, (k - 1 - n) * gap - high, step - 1)] for edge in edges for n in range(k)]
        return edges

    def positions(self, x: Value) -> Value:
        """Each input's number within its image."""
        image = self.inputs[-self.count :]
        return x.graph.iota([prod(image)], 0).reshape(image)

    def tap(self, x: Value, edges: Sequence[tuple[int, int, int]], fill: Number) -> Value:
        edges = edges[-x.rank :]
        x = x.pad([(-low, -high, 0) for low, high, _ in edges], fill)
        for n, (_, _, gap) in enumerate(edges):
            x = x.slice(n, range(0, x.shape[n], gap + 1))
        return x


def _pooling(count: int) -> None:
    @rule(f"max_pool{count}d_with_indices")
    def largest(call: Call, x: Value, *settings: Any) -> list[Value]:
        pool = _Pool(count, x.shape, call.shape, *settings[:4])
        y = pool.reduce(x, "maximum")
        index = call.operand(0, "s32")
        positions = pool.positions(x)
        for edges in reversed(pool.taps_of()):
            value = pool.tap(x, edges, extreme(x.element, False))
            position = pool.tap(positions, edges, -1)
            index = position.expand(y.shape).where((value.eq(y) | value.ne(value)) & (position >= 0), index)
        return [y, index]

    @rule(f"max_pool{count}d_with_indices_backward")
    def largest_back(call: Call, gradient: Value, x: Value, *settings: Any) -> Value:
        pool = _Pool(count, x.shape, gradient.shape, *settings[:4])
        index = settings[-1].to("s32")
        total = call.operand(0)
        positions = pool.positions(x)
        for edges in pool.taps_of():
            total = total + gradient.where(index.eq(pool.tap(positions, edges, -1)), 0).pad(edges)
        return total

    @rule(f"avg_pool{count}d")
    def average(call: Call, x: Value, *settings: Any) -> Value:
        *lists, _, counts_padding, divisor = settings
        pool = _Pool(count, x.shape, call.shape, *lists, [1])
        return pool.reduce(x.widened(), "add") / (divisor or pool.divisor(x, counts_padding))

    @rule(f"avg_pool{count}d_backward")
    def average_back(_call: Call, gradient: Value, x: Value, *settings: Any) -> Value:
        *lists, _, counts_padding, divisor = settings
        pool = _Pool(count, x.shape, gradient.shape, *lists, [1])
        return pool.spread(gradient.widened() / (divisor or pool.divisor(x, counts_padding)))


_pooling(2)
_pooling(3)


def _bins(size: int, count: int) -> list[range]:
    return [range(n * size // count, -(-(n + 1) * size // count)) for n in range(count)]


@rule("_adaptive_avg_pool2d _adaptive_avg_pool3d")
def _adapt(call: Call, x: Value, _sizes: list[int]) -> Value:
    x = x.widened()
    for n, (size, count) in enumerate(zip(x.shape, call.shape, strict=True)):
        if size % count:
            x = concatenate([x.slice(n, part).mean([n]) for part in _bins(size, count)], n)
        elif size != count:
            x = (
                x.reshape((*x.shape[:n], count, size // count, *x.shape[n + 1 :]))
                .mean([n + 1])
                .reshape(x.resized(n, count))
            )
    return x


@rule("_adaptive_avg_pool2d_backward _adaptive_avg_pool3d_backward")
def _adapt_back(_call: Call, gradient: Value, x: Value) -> Value:
    y = gradient.widened()
    for n, (size, count) in enumerate(zip(x.shape, gradient.shape, strict=True)):
        if size != count:
            total = y.graph.full(0, y.element, y.resized(n, size))
            inner = [(0, 0, 0)] * (y.rank - n - 1)
            for at, part in enumerate(_bins(size, count)):
                share = (y.slice(n, range(at, at + 1)) / len(part)).expand(y.resized(n, len(part)))
                total = total + share.pad([(part.start, size - part.stop, 0), *inner])
            y = total
    return y
