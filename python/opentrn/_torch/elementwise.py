"""Rules for element-wise operations, and for those that make new tensors."""

import math
from collections.abc import Callable
from typing import Any

import torch

from .hlo import Number, Value, is_float
from .rules import ELEMENTS, Call, rule

Operand = Value | Number


def _function(names: str, function: Callable[..., Value]) -> None:
    """For an operation whose operands are all promoted to the type of its result."""
    rule(names)(lambda call, *operands: function(*map(call.operand, operands)))


def _operands_of_division(call: Call, x: Operand, y: Operand) -> tuple[Value, Value]:
    if not is_float(call.element) and (isinstance(y, Value) or y == 0):
        call.checks.divisor(y.to(call.element) if isinstance(y, Value) else call.graph.full(y, call.element))
    return call.operand(x), call.operand(y)


def _division(names: str, function: Callable[[Value, Value], Value]) -> None:
    rule(names)(lambda call, x, y: function(*_operands_of_division(call, x, y)))


def _unary(op: str) -> Callable[[Value], Value]:
    return lambda x: x.unary(op)


def _binary(op: str) -> Callable[[Value, Value], Value]:
    return lambda x, y: x.binary(op, y)


def _rounding(op: str) -> Callable[[Value], Value]:
    return lambda x: x.unary(op) if is_float(x.element) else x


def _truncated(x: Value) -> Value:
    return x.unary("ceil").where(x < 0, x.unary("floor")) if is_float(x.element) else x


def _is_signed(x: Value) -> bool:
    return x.element[0] not in "up"


def _falls_short(remainder: Value, divisor: Value) -> Value:
    """Where a division that rounds toward zero is one more than a division that rounds down."""
    return remainder.ne(0) & ((remainder < 0) ^ (divisor < 0))


def _modulo(x: Value, y: Value) -> Value:
    remainder = x.binary("remainder", y)
    return (remainder + y).where(_falls_short(remainder, y), remainder)


def _floor_divide(x: Value, y: Value) -> Value:
    remainder = x.binary("remainder", y)
    if not is_float(x.element):
        return x / y - _falls_short(remainder, y)
    quotient = ((x - remainder) / y - _falls_short(remainder, y)).unary("round-nearest-even")
    return quotient.where(y.ne(0), x / y)


def _erfc(x: Value) -> Value:
    """From 1.5 on, 1 - erf(x) has lost too many bits, and 24 steps of Laplace's continued fraction give them all."""
    fraction = x
    for step in range(24, 0, -1):
        fraction = x + step / 2 / fraction
    return ((-(x * x)).unary("exponential") / (fraction * math.sqrt(math.pi))).where(x > 1.5, 1 - x.unary("erf"))


def _inverse_erf(x: Value) -> Value:
    """Winitzki's approximation, good to 0.2%, and two of Newton's steps. The tails take them on erfc."""
    size = x.unary("abs")
    logarithm = (-size).unary("log-plus-one") + size.unary("log-plus-one")
    middle = logarithm * 0.5 + 2 / (math.pi * 0.147)
    product = logarithm * (-1 / 0.147)
    y = (product / ((middle * middle + product).unary("sqrt") + middle)).unary("sqrt").where(size > 1e-3, size * 0.886)
    for _ in range(2):
        excess = (y.unary("erf") - size).where(size < 0.5, 1 - size - _erfc(y))
        y = y - excess * (y * y).unary("exponential") * (math.sqrt(math.pi) / 2)
    y = y.where(size.ne(1), math.inf)
    return (-y).where(x < 0, y)


def _hypotenuse(x: Value, y: Value) -> Value:
    sides = x.unary("abs"), y.unary("abs")
    longer = sides[0].maximum(sides[1])
    ratio = sides[0].minimum(sides[1]) / longer
    length = (longer * (ratio * ratio + 1).unary("sqrt")).where(longer.ne(0), 0)
    return length.where(sides[0].ne(math.inf) & sides[1].ne(math.inf), math.inf)


def _ldexp(x: Value, exponent: Value) -> Value:
    """In three steps, each of which fp32 holds, since a subnormal can be taken to the top of the range."""
    exponent = exponent.maximum(-300).minimum(300)
    third = (exponent * 0.33).unary("floor")
    step = x.like(2).binary("power", third)
    return x * x.like(2).binary("power", exponent - third * 2) * step * step


for _name in "acos acosh asin asinh atanh cosh erf log rsqrt sinh sqrt tan tanh".split():
    _function(_name, _unary(_name))
for _name, _op in {
    "exp": "exponential",
    "expm1": "exponential-minus-one",
    "log1p": "log-plus-one",
    "sin": "sine",
    "cos": "cosine",
    "sigmoid": "logistic",
    "neg": "negate",
    "bitwise_not": "not",
}.items():
    _function(_name, _unary(_op))
for _name, _op in {
    "mul.Tensor,Scalar": "multiply",
    "div.Tensor,Scalar": "divide",
    "maximum": "maximum",
    "minimum": "minimum",
    "atan2": "atan2",
    "pow.Tensor_Tensor,Scalar": "power",
    "bitwise_and.Tensor,Scalar,Scalar_Tensor": "and",
    "bitwise_or.Tensor,Scalar,Scalar_Tensor": "or",
    "bitwise_xor.Tensor,Scalar,Scalar_Tensor": "xor",
    "bitwise_left_shift.Tensor,Tensor_Scalar __lshift__.Tensor,Scalar": "shift-left",
}.items():
    _function(_name, _binary(_op))
_function(
    "bitwise_right_shift.Tensor,Tensor_Scalar __rshift__.Tensor,Scalar",
    lambda x, y: x.binary("shift-right-arithmetic" if _is_signed(x) else "shift-right-logical", y),
)
_function("floor", _rounding("floor"))
_function("ceil", _rounding("ceil"))
_function("round", _rounding("round-nearest-even"))
_function("trunc", _truncated)
rule("abs")(lambda call, x: x.widened().unary("abs") if _is_signed(x) else x)
_function("sign", lambda x: (x > 0).to(x.element) - (x < 0) if _is_signed(x) else x.ne(0))
_function("atan", lambda x: x.binary("atan2", 1))
_function("erfc", _erfc)
_function("erfinv", _inverse_erf)
_function("hypot", _hypotenuse)
_function("fmax", lambda x, y: x.where((x > y) | y.ne(y), y))
_function("fmin", lambda x, y: x.where((x < y) | y.ne(y), y))
_function("exp2", lambda x: x.like(2).binary("power", x))
_function("ldexp.Tensor", _ldexp)
_function("log2", lambda x: x.unary("log") * (1 / math.log(2)))
_function("log10", lambda x: x.unary("log") * (1 / math.log(10)))
_function("reciprocal", lambda x: 1 / x)
_function("relu", lambda x: x.maximum(0))
_function("leaky_relu", lambda x, slope: x.where(x > 0, x * slope))
_function("hardtanh", lambda x, low, high: x.maximum(low).minimum(high))
_division("fmod.Tensor,Scalar", _binary("remainder"))
_division("remainder.Tensor,Scalar,Scalar_Tensor", _modulo)
_division("floor_divide.default,Scalar", _floor_divide)

for _name, _test in {
    "eq": Value.eq,
    "ne": Value.ne,
    "lt": Value.__lt__,
    "le": Value.__le__,
    "gt": Value.__gt__,
    "ge": Value.__ge__,
}.items():

    @rule(f"{_name}.Tensor,Scalar")
    def _compare(call: Call, x: Value, y: Operand, test: Callable[..., Value] = _test) -> Value:
        element = ELEMENTS[torch.result_type(*call.examples)]
        return test(call.operand(x, element), call.operand(y, element))


_function("logical_and", _binary("and"))
_function("logical_or", _binary("or"))
_function("logical_xor", _binary("xor"))
_function("logical_not", _unary("not"))


@rule("signbit")
def _sign_bit(call: Call, x: Value) -> Value:
    if is_float(x.element):
        x = call.graph.emit("bitcast-convert", "s32", x.shape, x.to("f32"))
    return x < 0 if _is_signed(x) else call.operand(False)


rule("isnan")(lambda call, x: x.ne(x))
rule("isinf")(lambda call, x: x.widened().unary("abs").eq(math.inf) if is_float(x.element) else call.operand(False))
rule("where.self")(lambda call, test, x, y: call.operand(x, call.element).where(test.to("pred"), y))


def scaled(x: Value, factor: Number) -> Value:
    return x if factor == 1 else x * factor


rule("add.Tensor,Scalar")(lambda call, x, y, alpha: call.operand(x) + scaled(call.operand(y), alpha))
rule("sub.Tensor,Scalar")(lambda call, x, y, alpha: call.operand(x) - scaled(call.operand(y), alpha))


@rule("div.Tensor_mode,Scalar_mode")
def _divide(call: Call, x: Operand, y: Operand, mode: str | None) -> Value:
    x, y = _operands_of_division(call, x, y)
    return _floor_divide(x, y) if mode == "floor" else _truncated(x / y) if mode == "trunc" else x / y


@rule("pow.Tensor_Scalar")
def _power(call: Call, x: Value, exponent: Number) -> Value:
    if not is_float(call.element) and exponent < 0:
        raise RuntimeError("Integers to negative integer powers are not allowed.")
    x = call.operand(x)
    if exponent in (0.5, -0.5):
        return x.unary("sqrt" if exponent > 0 else "rsqrt")
    if exponent not in (1, 2, 3, 4, -1, -2):
        return x.binary("power", exponent)
    power = math.prod([x] * (abs(int(exponent)) - 1), start=x)  # type: ignore[call-overload]
    return power if exponent > 0 else 1 / power


@rule("round.decimals")
def _round_to_decimals(call: Call, x: Value, decimals: int) -> Value:
    """PyTorch's decomposition multiplies by 0.1, where its CPU kernel divides by 10."""
    scale = 10.0 ** abs(decimals)
    if decimals < 0:
        return (call.operand(x) / scale).unary("round-nearest-even") * scale
    return (call.operand(x) * scale).unary("round-nearest-even") / scale


@rule("clamp.default,Tensor")
def _clamp(call: Call, x: Value, low: Operand | None, high: Operand | None) -> Value:
    x = call.operand(x) if low is None else call.operand(x).maximum(low)
    return x if high is None else x.minimum(high)


@rule("gelu")
def _gelu(call: Call, x: Value, approximation: str) -> Value:
    x = call.operand(x)
    if approximation == "tanh":
        return x * 0.5 * (((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)).unary("tanh") + 1)
    return call.graph.emit("custom-call", x.element, x.shape, x, custom_call_target="AwsNeuronGelu")


@rule("empty.memory_format empty_strided empty_permuted new_empty_strided")
def _empty(call: Call, *_: Any) -> Value:
    return call.operand(0, call.element)


rule("full full_like fill.Scalar,Tensor copy")(lambda call, _, value, *rest: call.operand(value, call.element))
rule("scalar_tensor")(lambda call, value, *_: call.operand(value, call.element))


@rule("arange.start_step")
def _arange(call: Call, start: Number, _end: Number, step: Number, *_: Any) -> Value:
    element = call.operand(0).element
    return scaled(call.graph.iota(call.shape, 0).to(element), step) + start


rule("prims::iota")(lambda call, length, start, step, *_: _arange(call, start, 0, step))


def _uniform(call: Call) -> Value:
    """In [0, 1), in steps that the result's type holds, so that none rounds up to 1."""
    bits = {"bf16": 8, "f16": 11}.get(call.element, 24)
    return call.random_bits(call.shape).binary("shift-right-logical", 32 - bits).to("f32") * 2.0**-bits


def _fine_uniform(call: Call) -> Value:
    return call.random_bits(call.shape).binary("shift-right-logical", 8).to("f32") * 2.0**-24


@rule("randn.default randn_like")
def _normal(call: Call, *_: Any) -> Value:
    radius = ((1 - _fine_uniform(call)).unary("log") * -2).unary("sqrt")
    return radius * ((_fine_uniform(call) * 2 - 1) * math.pi).unary("sine")


@rule("native_dropout")
def _dropout(call: Call, x: Value, chance: float, training: bool | None) -> list[Value]:
    if training is False:
        return [x, call.operand(True, "pred")]
    kept = _fine_uniform(call) >= chance
    return [call.operand(x) * kept * (1 / (1 - chance) if chance < 1 else 0), kept]


def _bernoulli(call: Call, chance: Operand) -> Value:
    call.checks.probability(chance if isinstance(chance, Value) else call.graph.full(chance, "f32"))
    return _fine_uniform(call) < chance


def _has_no_generator(*arguments: Any) -> bool:
    return arguments[-1] is None


rule("rand rand_like")(lambda call, *_: _uniform(call))
rule("uniform", _has_no_generator)(lambda call, x, low, high, _: _uniform(call) * (high - low) + low)
rule("normal_functional", _has_no_generator)(lambda call, x, mean, deviation, _: _normal(call) * deviation + mean)
rule("bernoulli", _has_no_generator)(lambda call, chance, _: _bernoulli(call, chance))
rule("bernoulli.p,Tensor", _has_no_generator)(lambda call, x, chance, _: _bernoulli(call, chance))


@rule("randint.low", lambda low, high, *_: high - low < 2**24)
def _integers(call: Call, low: int, high: int, *_: Any) -> Value:
    return call.random_bits(call.shape).binary("remainder", high - low).to("s64") + low


rule("randint", lambda high, *_: high < 2**24)(lambda call, high, *_: _integers(call, 0, high))
rule("random.from", lambda x, low, high, generator: not generator and high is not None and 0 < high - low < 2**24)(
    lambda call, x, low, high, _: _integers(call, low, high)
)
rule("random.to", lambda x, high, generator: not generator and 0 < high < 2**24)(
    lambda call, x, high, _: _integers(call, 0, high)
)
