"""Rules for operations that PyTorch could decompose, but that models and optimisers call all the time.

One rule costs a tenth of tracing a decomposition, and its numbers can be inputs of the graph.
"""

import math
from typing import Any

import torch

from .elementwise import Operand, scaled
from .hlo import Number, Value
from .movement import along
from .rules import ELEMENTS, Call, axes, rule


def _formula(names: str, function: Any) -> None:
    rule(names)(lambda call, *operands: function(*map(call.operand, operands)))


def _silu_backward(gradient: Value, x: Value) -> Value:
    gate = x.unary("logistic")
    return gradient * gate * (x * (1 - gate) + 1)


def _lerp(start: Value, end: Value, weight: Value) -> Value:
    """From the nearer end, so that both ends are exact."""
    is_near_start = weight.unary("abs") < 0.5
    return start.where(is_near_start, end) + weight.where(is_near_start, weight - 1) * (end - start)


_formula("silu", lambda x: x * x.unary("logistic"))
_formula("silu_backward", _silu_backward)
_formula("sigmoid_backward", lambda gradient, y: gradient * (1 - y) * y)
_formula("tanh_backward", lambda gradient, y: gradient * (1 - y * y))
_formula("threshold_backward", lambda gradient, x, limit: x.like(0).where(x <= limit, gradient))
_formula("lerp.Scalar,Tensor", _lerp)
_formula("addcmul", lambda x, y, z, factor: x + factor * y * z)
_formula("addcdiv", lambda x, y, z, factor: x + factor * y / z)
_formula("clamp_min.default,Tensor", lambda x, low: x.maximum(low))
_formula("clamp_max.default,Tensor", lambda x, high: x.minimum(high))
rule("rsub.Tensor,Scalar")(lambda call, x, y, alpha: call.operand(y) - scaled(call.operand(x), alpha))


@rule("masked_fill.Scalar,Tensor")
def _masked_fill(call: Call, x: Value, mask: Value, new: Operand) -> Value:
    return call.operand(new, call.element).where(mask.to("pred"), x)


@rule("gelu_backward")
def _gelu_backward(call: Call, gradient: Value, x: Value, approximation: str) -> Value:
    x = call.operand(x)
    if approximation == "tanh":
        scale = math.sqrt(2 / math.pi)
        bend = ((x + x * x * x * 0.044715) * scale).unary("tanh")
        slope = (bend + 1) * 0.5 + x * (1 - bend * bend) * (x * x * (3 * 0.044715) + 1) * (scale / 2)
    else:
        density = (x * x * -0.5).unary("exponential") * (1 / math.sqrt(2 * math.pi))
        slope = ((x * math.sqrt(0.5)).unary("erf") + 1) * 0.5 + x * density
    return slope * gradient


@rule("_softmax_backward_data")
def _softmax_backward(_call: Call, gradient: Value, y: Value, dimension: int, _dtype: Any) -> Value:
    y = y.widened()
    return y * (gradient.widened() - (y * gradient).reduce("add", axes(y, dimension)))


@rule("_log_softmax_backward_data")
def _log_softmax_backward(_call: Call, gradient: Value, y: Value, dimension: int, _dtype: Any) -> Value:
    gradient = gradient.widened()
    return gradient - y.widened().unary("exponential") * gradient.reduce("add", axes(y, dimension))


@rule("native_layer_norm_backward")
def _layer_norm_backward(
    _call: Call, gradient: Value, x: Value, shape: list[int], mean: Value, scale: Value, weight: Value | None, *_: Any
) -> list[Value]:
    outer = range(x.rank - len(shape))
    inner = range(len(outer), x.rank)
    gradient = gradient.widened()
    normal = (x.widened() - mean) * scale
    change = gradient * weight if weight else gradient
    centred = change - change.mean(inner) - normal * (change * normal).mean(inner)
    return [centred * scale, (gradient * normal).reduce("add", outer), gradient.reduce("add", outer)]


@rule("all.default,dim,dims")
def _all(_call: Call, x: Value, dimensions: Any = None, *_: Any) -> Value:
    return x.to("pred").reduce("minimum", [] if dimensions == [] else axes(x, dimensions))


def _above_diagonal(x: Value) -> Value:
    return x.graph.iota(x.shape[-2:], 1) - x.graph.iota(x.shape[-2:], 0)


def _clipped(x: Value, diagonal: int) -> Number:
    return max(-x.shape[-2], min(diagonal, x.shape[-1]))


rule("triu")(lambda call, x, diagonal: x.where(_above_diagonal(x) >= _clipped(x, diagonal), 0))
rule("tril")(lambda call, x, diagonal: x.where(_above_diagonal(x) <= _clipped(x, diagonal), 0))


# A gather costs about as much as comparing with a hundred edges, and a binary search of this many takes ten.
_MOST_EDGES_TO_COMPARE = 1024


@rule("searchsorted.Tensor")
def _search(call: Call, edges: Value, x: Value, _narrow: bool, right: bool, side: str | None, order: Any) -> Value:
    """Counts the edges that come before each value. NaN comes after everything."""
    element = ELEMENTS[torch.result_type(*call.examples[:2])]
    count = edges.shape[-1]
    edges = (along(edges, edges.rank - 1, order) if order else edges).to(element)
    x = x.to(element).reshape((*edges.shape[:-1], math.prod(x.shape) // math.prod(edges.shape[:-1])))

    def is_past(edge: Value) -> Value:
        value = x.broadcast(edge.shape, range(x.rank))
        return (edge <= value if right or side == "right" else edge < value) | value.ne(value)

    if count <= _MOST_EDGES_TO_COMPARE:
        every = edges.broadcast((*x.shape, count), [*range(edges.rank - 1), x.rank])
        return is_past(every).to("s32").reduce("add", [x.rank])
    found = call.graph.full(0, "s32", x.shape)
    for bit in reversed(range(count.bit_length())):
        further = (found + (1 << bit)).minimum(count)
        found = further.where(is_past(along(edges, edges.rank - 1, further - 1)), found)
    return found
