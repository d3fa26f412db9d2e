"""Rules for reductions, normalisations and sorting."""

from collections.abc import Sequence
from math import inf, prod
from typing import Any

from .hlo import Value, is_float
from .rules import Call, at_least_1d, axes, axis, rule

Dimensions = Sequence[int] | int | None


def _reduction(whole: str, along: str, op: str) -> None:
    @rule(along)
    def reduce(call: Call, x: Value, dimensions: Dimensions, *_: Any) -> Value:
        return x.to(call.element).widened().reduce(op, axes(x, dimensions))

    rule(whole)(lambda call, x, *_: reduce(call, x, None))


_reduction("sum", "sum.dim_IntList prims::sum", "add")
_reduction("prod", "prod.dim_int", "multiply")
_reduction("max", "amax", "maximum")
_reduction("min", "amin", "minimum")


@rule("any.default,dim,dims")
def _any(_call: Call, x: Value, dimensions: Dimensions = None, *_: Any) -> Value:
    return x.to("pred").reduce("maximum", [] if dimensions == [] else axes(x, dimensions))


rule("mean.dim")(lambda call, x, dimensions, *_: x.to(call.element).widened().mean(axes(x, dimensions)))
rule("mean")(lambda call, x, *_: x.to(call.element).widened().mean(axes(x, None)))


@rule("var_mean.correction")
def _moments(_call: Call, x: Value, dimensions: Dimensions, correction: float | None, *_: Any) -> list[Value]:
    x, over = x.widened(), axes(x, dimensions)
    mean = x.mean(over)
    count = prod(x.shape[n] for n in over) - (1 if correction is None else correction)
    centred = x - mean
    return [(centred * centred).reduce("add", over) / max(count, 0), mean]


rule("var.correction prims::var")(lambda *arguments: _moments(*arguments)[0])


def _position(x: Value, dimension: int | None, largest: bool) -> Value:
    x = x.reshape([prod(x.shape)]) if dimension is None else at_least_1d(x)
    x, dimension = x.to("u8") if x.element == "pred" else x, axis(x, dimension or 0)
    shape = x.shape[:dimension] + x.shape[dimension + 1 :]
    target = "Max" if largest else "Min"
    return x.graph.emit(
        "custom-call", "s32", shape, x, custom_call_target=f"AwsNeuronArg{target}", backend_config=str(dimension)
    )


rule("argmax")(lambda call, x, dimension, _: _position(x, dimension, True))
rule("argmin")(lambda call, x, dimension, _: _position(x, dimension, False))
rule("max.dim")(lambda call, x, dim, _: [x.reduce("maximum", axes(x, dim)), _position(x, dim, True)])
rule("min.dim")(lambda call, x, dim, _: [x.reduce("minimum", axes(x, dim)), _position(x, dim, False)])


def _running(call: Call, x: Value, dimension: int, op: str) -> Value:
    x = at_least_1d(x.to(call.element).widened())
    sizes = [size if n == axis(x, dimension) else 1 for n, size in enumerate(x.shape)]
    (start, apply) = x.reducer(op)
    span = dict(size=sizes, pad=[(size - 1, 0) for size in sizes])
    return x.graph.emit("reduce-window", x.element, x.shape, x, start, window=span, to_apply=apply)


rule("cumsum")(lambda call, x, dimension, _: _running(call, x, dimension, "add"))
rule("cumprod")(lambda call, x, dimension, _: _running(call, x, dimension, "multiply"))


def _shifted(x: Value, dimension: int) -> Value:
    x = x.widened()
    return x - x.reduce("maximum", axes(x, dimension))


@rule("_softmax")
def _softmax(_call: Call, x: Value, dimension: int, *_: Any) -> Value:
    powers = _shifted(x, dimension).unary("exponential")
    return powers / powers.reduce("add", axes(x, dimension))


@rule("_safe_softmax")
def _softmax_or_zeros(call: Call, x: Value, dimension: int, *_: Any) -> Value:
    x = x.to(call.element).widened()
    return _softmax(call, x, dimension).where(x.reduce("maximum", axes(x, dimension)).ne(-inf), 0)


@rule("_log_softmax")
def _log_softmax(_call: Call, x: Value, dimension: int, *_: Any) -> Value:
    shifted = _shifted(x, dimension)
    return shifted - shifted.unary("exponential").reduce("add", axes(x, dimension)).unary("log")


@rule("native_layer_norm")
def _layer_norm(
    call: Call, x: Value, shape: list[int], weight: Value | None, bias: Value | None, epsilon: float
) -> list[Value]:
    variance, mean = _moments(call, x, range(x.rank - len(shape), x.rank), 0)
    scale = (variance + epsilon).unary("rsqrt")
    y = (x.widened() - mean) * scale
    y = y * weight if weight else y
    return [y + bias if bias else y, mean, scale]


@rule("_native_batch_norm_legit_no_training")
def _batch_norm(
    call: Call, x: Value, weight: Value | None, bias: Value | None, mean: Value, variance: Value, _: float, eps: float
) -> list[Value]:
    scale = (variance.widened() + eps).unary("rsqrt")
    factor = scale * weight if weight else scale
    shift = -factor * mean + (bias or 0)
    return [x.widened() * factor.broadcast(x.shape, [1]) + shift.broadcast(x.shape, [1]), mean, scale]


@rule("sort")
def _sort(_call: Call, x: Value, dimension: int, descending: bool) -> list[Value]:
    def is_before(a: Value, b: Value, *_: Value) -> Value:
        a, b = (b, a) if descending else (a, b)
        return (a < b) | (b.ne(b) & a.eq(a)) if is_float(a.element) else a < b

    x, dimension = at_least_1d(x), axis(x, dimension)
    return x.graph.emit_tuple(
        "sort",
        [(x.element, x.shape), ("s32", x.shape)],
        x,
        x.graph.iota(x.shape, dimension),
        dimensions=[dimension],
        is_stable=True,
        to_apply=x.graph.computation(is_before, x.element, x.element, "s32", "s32"),
    )


rule("sort.stable")(lambda call, x, _stable, dimension, descending: _sort(call, x, dimension, descending))


@rule("topk")
def _top(_call: Call, x: Value, count: int, dimension: int, largest: bool, _sorted: bool) -> list[Value]:
    x = at_least_1d(x)
    order = sorted(range(x.rank), key=lambda n: n == axis(x, dimension))
    x = x.transpose(order)
    parts = [(element, x.resized(x.rank - 1, count)) for element in (x.element, "s32")]
    return [part.scattered_to(order) for part in x.graph.emit_tuple("topk", parts, x, k=count, largest=largest)]
